#include "trace/tensors/gradients.h"

#include <algorithm>

#include "guards/explain.h"
#include "infer/dataless_run.h"
#include "python/native_function.h"
#include "python/package.h"
#include "torch/layout.h"
#include "torch/leaves.h"
#include "trace/builtins/builtin.h"
#include "trace/protocols/protocols.h"
#include "trace/tensors/operation.h"
#include "trace/tensors/recording.h"
#include "trace/tensors/sizes.h"
#include "trace/tensors/tensors.h"
#include "trace/tensors/torch_function.h"

namespace torchtrace {
namespace {

using Tensors = std::vector<Tensor*>;
using Gradients = std::vector<DatalessRun::Gradient>;

[[noreturn]] void refuse_backward(const std::string& why) { graph_break(Reason::Backward, why); }

PyObject* gradient_field() { return global<"torch._C", "TensorBase.grad">(); }

bool has_met_gradient(Tensor* leaf) {
  const auto& fields = leaf->attributes().fields;
  return std::ranges::count(fields, gradient_field(), &std::pair<PyObject*, Value*>::first) > 0;
}

bool sets_gradient(const Effect& effect) {
  const Values& args = effect.call.args.positional;
  return args.size() == 3 && args[0]->real.get() == gradient_field();
}

Ref ask_if_plain_leaf(Positional args) { return make_bool(is_plain_leaf(args[0])); }

class BackwardPass {
 public:
  // (outputs, tangents, retain_graph, create_graph, inputs, allow_unreachable, accumulate_grad)
  explicit BackwardPass(const Invocation& call)
      : trace_(call.trace),
        retains_(is_true(trace_, call[2])),
        creates_graph_(is_true(trace_, call[3])),
        allows_unused_(is_true(trace_, call.size() > 5 ? call[5] : call.keyword("allow_unreachable"_py))),
        accumulates_(is_true(trace_, call.keyword("accumulate_grad"_py))) {
    check_graph_so_far();
    outputs_ = tensors_in(call[0]);
    tangents_ = tensors_in(call[1]);
    inputs_ = tensors_in(call[4]);
  }

  Value* record() {
    if (accumulates_ && creates_graph_) refuse_backward("backward(create_graph=True)");
    Tensors histories;
    Tensors leaves;
    for (Tensor* tensor : trace_.recording.tensors) {
      if (!tensor->meta->requires_grad || !(tensor->meta->is_leaf || tensor->is_outside())) continue;
      (tensor->meta->is_leaf ? leaves : histories).push_back(tensor);
      tensor->identity_matters |= tensor->is_outside();
    }
    if (inputs_.empty()) inputs_ = std::move(leaves);
    const Gradients gradients = rehearse(histories);
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (gradients[i].meta) check_input(inputs_[i]);
      if (!gradients[i].meta && !allows_unused_) graph_break(Reason::OperationRaises, "an input is unused");
    }
    return accumulates_ ? accumulate(gradients) : collect_gradients(gradients);
  }

 private:
  void check_graph_so_far() const {
    const Recording& recording = trace_.recording;
    if (!trace_.settings.captures_steps)
      refuse_backward("only \"native\" and \"eager\" take one, and with no passes or verify");
    if (trace_.subgraph != nullptr) refuse_backward("it is inside a transformed function");
    if (recording.calls_foreign_code) refuse_backward("it follows a custom operator");
    if (recording.has_stale_views) refuse_backward("it follows a change of requires_grad in shared memory");
    // The graph would call that backward before the effects are applied.
    const auto is_function = [](const Node& node) {
      return node.target.get() == package::autograd_function();
    };
    if (!(std::ranges::all_of(trace_.journal.effects, sets_gradient) &&
          trace_.journal.written_lists.empty()) &&
        std::ranges::any_of(recording.graph.nodes(), is_function)) {
      refuse_backward("an autograd Function's backward could see what this code has changed");
    }
  }

  Tensors tensors_in(Value* sequence) const {
    Tensors tensors;
    for (Value* item : collect(trace_, sequence)) {
      Tensor* tensor = tensors.emplace_back(as<Tensor>(item));
      if (tensor == nullptr) refuse_backward("it is given a " + type_name(item));
      if (may_be_handled(trace_, tensor)) refuse_backward("a __torch_function__ could see it");
      if (!is_trained_natively(meta_of(trace_, tensor)))
        refuse_backward("it runs on " + device_name(*tensor->meta));
      node_of(trace_, tensor);
    }
    return tensors;
  }

  void catch_up() const {
    std::unordered_map<NodeId, Ref> examples;
    const Recording& recording = trace_.recording;
    for (const auto& [source, node] : recording.number_nodes) examples[node] = trace_.examples[source];
    for (const auto& value : trace_.values()) {
      if (value->kind == Value::Kind::Late)
        examples[as<Late>(value.get())->node] = as<Late>(value.get())->example;
    }
    trace_.notes<DatalessRun>().catch_up(recording.graph, trace_.guards.modes, [&](NodeId id) {
      const auto found = examples.find(id);
      return found != examples.end() ? found->second : Ref();
    });
  }

  // Of the inputs. `histories` are the outside tensors that a pass would go on through.
  Gradients rehearse(const Tensors& histories) const {
    const auto nodes_of = [](const Tensors& tensors) {
      std::vector<NodeId> nodes(tensors.size());
      std::ranges::transform(tensors, nodes.begin(), &Tensor::node);
      return nodes;
    };
    DatalessRun::Pass pass = {nodes_of(outputs_), nodes_of(tangents_), nodes_of(inputs_), retains_,
                              creates_graph_};
    std::ranges::copy(nodes_of(histories), std::back_inserter(pass.inputs));
    catch_up();
    std::optional<Gradients> gradients = trace_.notes<DatalessRun>().differentiate(pass);
    if (!gradients) refuse_backward(trace_.notes<DatalessRun>().obstacle());
    const auto is_reached = [](const DatalessRun::Gradient& gradient) { return gradient.meta.has_value(); };
    if (std::ranges::any_of(std::span(*gradients).last(histories.size()), is_reached))
      refuse_backward("it reaches a tensor that was computed before this graph");
    gradients->resize(inputs_.size());
    if (std::ranges::none_of(*gradients, is_reached)) refuse_backward("it gives no gradient");
    return *std::move(gradients);
  }

  void check_input(Tensor* input) const {
    if (input->has_unknown_sizes) refuse_backward("a gradient's sizes depend on data");
    if (accumulates_ && !input->meta->is_leaf) refuse_backward("one of its inputs is not a leaf");
    if (may_be_handled(trace_, input)) refuse_backward("a __torch_function__ could see it");
    if (!is_trained_natively(*input->meta)) refuse_backward("it runs on " + device_name(*input->meta));
    if (!input->is_outside()) return;
    Value* is_plain = trace_.read_call(native_function<ask_if_plain_leaf, 1>("has_no_hooks"), {input});
    if (trace_.pin(is_plain) != Py_True)
      refuse_backward(source_name(trace_.guards, input->source) + " has a hook, or a grad_dtype of its own");
  }

  Value* tuple_of(const Tensors& tensors) const { return trace_.tuple({tensors.begin(), tensors.end()}); }

  // It frees what autograd has saved, and raises if some of that has been written to.
  static Inference inference_of_pass() {
    return {.outcome = {.kind = Outcome::Kind::Sequence, .object = Ref::create(&PyTuple_Type)},
            .effects = {.mutates = true, .can_fail_on_data = true},
            .runs_kernels = true};
  }

  // `result` is what later passes rehearse with.
  Values add_pass(PyObject* target, const Values& args, const Inference& inference, Ref result) const {
    Operation operation(trace_, Node::Kind::CallFunction, target, {args});
    const Values results = items_of(trace_, operation.record(inference));
    const Graph& graph = trace_.recording.graph;
    NodeId id = graph.size() - 1;
    while (graph[id].target.get() != target) --id;
    trace_.notes<DatalessRun>().settle(id, std::move(result));
    return results;
  }

  Value* accumulate(const Gradients& gradients) const {
    Tensors leaves;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (gradients[i].meta && std::ranges::count(leaves, inputs_[i]) == 0) leaves.push_back(inputs_[i]);
    }
    const auto is_shared = [&](const Tensor* leaf) { return leaf->is_outside() && !leaf->is_written; };
    if (const auto shared = std::ranges::find_if(leaves, is_shared); shared != leaves.end())
      trace_.updates.accumulations.emplace_back(trace_.current_step(), *shared);
    Inference inference = inference_of_pass();
    Values sums;
    int operand = static_cast<int>(outputs_.size() + tangents_.size() + leaves.size());
    Assumptions assumed;
    for (Tensor* leaf : leaves) {
      Tensor* sum = as<Tensor>(sums.emplace_back(gradient_of(trace_, leaf)));
      if (sum != nullptr && (may_be_handled(trace_, sum) || meta_of(trace_, sum).requires_grad))
        refuse_backward("it adds to a gradient that has a history or a class of its own");
      if (sum != nullptr) inference.written.push_back(operand++);
      inference.outcome.items.push_back(
          sum != nullptr ? Outcome{.object = none()}
                         : Outcome{Outcome::Kind::Tensor, meta_of_gradient(meta_of(trace_, leaf))});
    }
    assume(trace_, std::vector(assumed.conditions));
    const Values results = add_pass(package::backward(),
                                    {tuple_of(outputs_), tuple_of(tangents_), tuple_of(leaves),
                                     trace_.tuple(sums), trace_.boolean(retains_)},
                                    inference, make_list({}));
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      if (is_none(sums[i])) set_gradient(trace_, leaves[i], results[i]);
    }
    return trace_.none();
  }

  TensorMeta with_sizes_of(Tensor* input, TensorMeta example) const {
    const Sizes sizes = meta_of(trace_, input).all_sizes();
    example.set_layout(
        sizes, strides_like(example, sizes, [&](int dim) -> Size {
          if (input->meta->has_symbols() && example.sizes[dim] > 1 && example.strides[dim] != 0)
            refuse_backward("a gradient of changing size has gaps");
          return example.strides[dim];
        }));
    return example;
  }

  Value* collect_gradients(const Gradients& gradients) const {
    Tensors used;
    std::vector<Ref> examples;
    Inference inference = inference_of_pass();
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (!gradients[i].meta) continue;
      used.push_back(inputs_[i]);
      examples.push_back(gradients[i].tensor);
      inference.outcome.items.push_back(
          {Outcome::Kind::Tensor, with_sizes_of(inputs_[i], *gradients[i].meta)});
    }
    const Values results = add_pass(package::grad(),
                                    {tuple_of(outputs_), tuple_of(tangents_), tuple_of(used),
                                     trace_.boolean(retains_), trace_.boolean(creates_graph_)},
                                    inference, torchtrace::make_tuple(examples));
    Values all(tangents_.begin(), tangents_.end());
    auto next = results.begin();
    for (const DatalessRun::Gradient& gradient : gradients) {
      Value* result = gradient.meta ? *next++ : trace_.none();
      if (gradient.view_of >= 0) as<Tensor>(result)->base = as<Tensor>(all[gradient.view_of])->base;
      all.push_back(gradient.same_as >= 0 ? all[gradient.same_as] : result);
    }
    return trace_.tuple({all.begin() + std::ssize(tangents_), all.end()});
  }

  Trace& trace_;
  bool retains_;
  bool creates_graph_;
  bool allows_unused_;
  bool accumulates_;
  Tensors outputs_;
  Tensors tangents_;
  Tensors inputs_;
};

Value* trace_engine(const Invocation& call) {
  const bool is_as_pytorch_calls = call.keyword("accumulate_grad"_py) != nullptr &&
                                   (call.size() > 5 || call.keyword("allow_unreachable"_py) != nullptr);
  return is_as_pytorch_calls ? BackwardPass(call).record() : nullptr;
}

Value* trace_captures_steps(const Invocation& call) {
  Trace& trace = call.trace;
  return trace.boolean(trace.settings.captures_steps &&
                       std::ranges::all_of(call.args.positional, [&](Value* value) {
                         return is_trained_natively(meta_of(trace, require<Tensor>(value)));
                       }));
}

Value* trace_vary(const Invocation& call) {
  if (call[0]->type == &PyFloat_Type) as_variable(call[0]);
  return call.trace.none();
}

const BuiltinTable gradients_table = {
    {"torch.autograd.graph", "_engine_run_backward", trace_engine, 5},
    {package::kIntrinsics, "captures_steps", trace_captures_steps},
    {package::kIntrinsics, "fuses",
     [](const Invocation& call) -> Value* { return call.trace.boolean(call.trace.settings.fuses); }, 0, 0},
    {package::kIntrinsics, "vary", trace_vary, 1, 1},
    {package::kIntrinsics, "keep_out",
     [](const Invocation& /*call*/) -> Value* { graph_break(Reason::KeptOut); }, 0, 0},
    {package::kIntrinsics, "as_one_node",
     [](const Invocation& call) {
       return call_torch(call.trace, call.trace.pin(resolve(call[0])), call.args.without_first());
     },
     1},
};

}  // namespace

Value* gradient_of(Trace& trace, Tensor* leaf) {
  if (!meta_of(trace, leaf).is_leaf)
    graph_break(Reason::TensorOperation, "the grad of a tensor that is not a leaf");
  const bool has_field = leaf->is_outside() || (leaf->attributes_or_null && has_met_gradient(leaf));
  return has_field ? get_field(trace, leaf, "grad"_py) : trace.none();
}

void set_gradient(Trace& trace, Tensor* leaf, Value* value) {
  const bool is_dropped_unseen = leaf->is_outside() && is_none(value) && !has_met_gradient(leaf);
  if (is_dropped_unseen && trace.settings.captures_steps && trace.subgraph == nullptr &&
      describe(leaf->real)) {
    const TensorMeta& meta = meta_of(trace, leaf);
    if (meta.requires_grad && meta.is_leaf && is_trained_natively(meta)) {
      add_node(trace, {.target = Ref::create(package::drop_gradient()),
                       .args = {Argument::of_node(node_of(trace, leaf))}});
    }
  }
  // Nothing that runs in between reads it, and the graph would have to keep the earlier gradient.
  const auto is_replaced = [&](const Effect& effect) {
    return sets_gradient(effect) && effect.call.args.positional[1] == leaf;
  };
  if (leaf->is_outside() && trace.subgraph == nullptr &&
      std::erase_if(trace.journal.effects, is_replaced) == 0)
    ++trace.recording.gradients;
  set_field(trace, leaf, "grad"_py, value);
}

bool passes_break_of_optimizer(Trace& trace) {
  const Frame& frame = *trace.frame;
  PyObject* asks_for_breaks = tuple_items(package::around_step())[0];
  if (!trace.settings.captures_steps || as_object(frame.code->object) != asks_for_breaks) return false;
  const auto self = std::ranges::find(frame.code->local_names, "self"_py, &Ref::get);
  call(trace, trace.known(package::before_step()),
       {{frame.locals.at(self - frame.code->local_names.begin())}});
  return true;
}

}  // namespace torchtrace
