#include "runtime/functionalize.h"

#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <unordered_map>

#include "graph/evaluation.h"
#include "infer/probe_keys.h"
#include "ir/verifier.h"
#include "lower/kernel_log.h"
#include "optimize/passes.h"
#include "python/objects.h"
#include "runtime/listing.h"

namespace torchtrace {
namespace {

namespace functional = at::functionalization::impl;

class Functionalizer {
 public:
  Functionalizer(const Graph& graph, const FunctionalizeRequest& request)
      : graph_(graph), request_(request), log_(request.is_joint), function_(log_.graph().function) {}

  Ref run() {
    for (PyObject* input : request_.inputs) add_input(input);
    try {
      run_as_binding([&] { record(); });
    } catch (const PythonError&) {
      if (!log_.failure()) throw;
    }
    if (const auto& failure = log_.failure())
      return call_python(request_.refuse, make_str(failure->reason), make_int(failure->node));

    std::vector<Ref> updated;
    for (ir::ValueId place = 0; place < std::ssize(inputs_); ++place) {
      if (inputs_[place].last == place) continue;
      write_back(place);
      updated.push_back(make_int(place));
    }
    std::vector<Ref> outputs;
    for (const Output& output : outputs_) {
      if (output.id >= 0) function_.outputs.push_back(output.id);
      outputs.push_back(torchtrace::make_tuple({make_int(output.id), output.constant}));
    }
    ir::verify(function_);
    ir::eliminate_dead_code(function_);

    std::vector<Ref> constants;
    for (const auto& [id, tensor] : log_.graph().constants)
      constants.push_back(torchtrace::make_tuple({make_int(id), wrap(tensor)}));
    return torchtrace::make_tuple({list_layouts(log_.graph()), list_instructions(log_.graph()),
                                   make_list(outputs), make_list(tangents_), make_list(constants),
                                   make_list(updated)});
  }

 private:
  struct Input {
    at::Tensor primal;  // the leaf that gets its gradient
    at::Tensor given;   // to the graph
    ir::ValueId last;   // what it holds when the graph has run
  };
  struct Output {
    ir::ValueId id = -1;
    Ref constant = none();
  };

  static bool is_tensor(PyObject* object) { return is_tensor_type(Py_TYPE(object)); }
  static bool requires_grad(PyObject* object) { return is_tensor(object) && unwrap(object).requires_grad(); }

  void add_input(PyObject* object) {
    const at::Tensor alias = is_tensor(object) ? unwrap(object).detach() : at::Tensor();
    Input& input = inputs_.emplace_back(Input{.last = log_.add_input(alias)});
    if (!alias.defined()) return;
    places_[object] = input.last;
    input.given = input.primal = functional::to_functional_tensor(alias);
    if (!requires_grad(object)) return;
    input.primal.set_requires_grad(true);
    if (unwrap(object).is_leaf()) return;
    // A tensor with a history may be written to, which a leaf may not.
    input.given = functional::to_functional_tensor(alias);
    torch::autograd::impl::set_gradient_edge(input.given, torch::autograd::impl::gradient_edge(input.primal));
  }

  void record() {
    const KernelHandler::Scope logging(log_);
    const c10::impl::IncludeDispatchKeyGuard functionalizing(c10::DispatchKey::Functionalize);
    const functional::FunctionalizationReapplyViewsGuard keeps_views(true);
    const Ref results = steal_or_throw(PySequence_Tuple(run_nodes()));
    for (PyObject* result : tuple_items(results))
      outputs_.push_back(is_tensor(result) ? Output{value_of(unwrap(result))}
                                           : Output{-1, Ref::create(result)});
    result_count_ = outputs_.size();
    for (Input& input : inputs_) {
      if (input.given.defined()) input.last = value_of(input.given);
    }
    if (request_.is_joint) run_backward(tuple_items(results));
  }

  Ref run_nodes() {
    std::vector<NodeId> last_use(graph_.size());
    for (NodeId id = 0; id < graph_.size(); ++id) {
      last_use[id] = id;
      for_each_use(graph_[id], [&](NodeId used) { last_use[used] = id; });
    }
    std::vector<Ref> values(graph_.size());
    const ValueOf value_of = [&](NodeId id) { return values[id]; };
    // An ATen graph has no no_grad regions, so gradients are stopped where one is entered.
    const bool stops_gradients = c10::GradMode::is_enabled() && !request_.is_joint;
    auto operand = request_.operands.begin();
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      if (node.kind == Node::Kind::Output) return evaluate_argument(node.args.at(0), value_of);
      if (node.kind == Node::Kind::Input) {
        if (operand == request_.operands.end()) throw_python(PyExc_TypeError, "too few inputs for the graph");
        values[id] = is_tensor(*operand) ? wrap(inputs_[places_.at(*operand)].given) : Ref::create(*operand);
        ++operand;
      } else if (node.kind == Node::Kind::GetAttr) {
        values[id] = follow_path(request_.owner, node.target);
      } else {
        log_.enter_node(id);
        const Ref callee = node.kind == Node::Kind::CallModule     ? follow_path(request_.owner, node.target)
                           : node.kind == Node::Kind::CallFunction ? node.target
                                                                   : Ref();
        values[id] = call_with_arguments(callee, node, value_of);
        if (stops_gradients && !c10::GradMode::is_enabled()) {
          std::vector<Ref> used;
          for_each_use(node, [&](NodeId each) { used.push_back(values[each]); });
          if (std::ranges::any_of(used, requires_grad))
            values[id] = call_python(request_.detach, values[id], make_list(used));
        }
      }
      const auto drop_if_dead = [&](NodeId each) {
        if (last_use[each] == id) values[each] = {};
      };
      for_each_use(node, drop_if_dead);
      drop_if_dead(id);
    }
    return torchtrace::make_tuple({});
  }

  ir::ValueId value_of(const at::Tensor& tensor) {
    if (!functional::isFunctionalTensor(tensor)) return log_.value_of(tensor);
    functional::sync(tensor);  // applies the writes that were made through other views
    return log_.value_of(functional::from_functional_tensor(tensor));
  }

  void run_backward(std::span<PyObject* const> results) {
    log_.enter_backward();
    outputs_.resize(result_count_ + inputs_.size());
    std::vector<at::Tensor> wanted;
    std::vector<std::size_t> slots;
    for (std::size_t place = 0; place < inputs_.size(); ++place) {
      if (!requires_grad(request_.inputs[place])) continue;
      wanted.push_back(inputs_[place].primal);
      slots.push_back(result_count_ + place);
    }
    if (wanted.empty()) return;
    std::vector<at::Tensor> roots;
    std::vector<at::Tensor> tangents;
    for (int place = 0; place < std::ssize(results); ++place) {
      if (!requires_grad(results[place])) continue;
      roots.push_back(unwrap(results[place]));
      tangents.push_back(add_tangent(roots.back(), place));
    }
    if (roots.empty()) return;
    const std::vector<at::Tensor> gradients = differentiate(roots, wanted, tangents);
    for (std::size_t i = 0; i < slots.size(); ++i) {
      if (gradients[i].defined()) outputs_[slots[i]].id = value_of(gradients[i]);
    }
  }

  static std::vector<at::Tensor> differentiate(const std::vector<at::Tensor>& roots,
                                               const std::vector<at::Tensor>& wanted,
                                               const std::vector<at::Tensor>& tangents) {
    // The log belongs to this thread, and backward is not meant to run under autocast.
    struct OneThread {
      c10::AutogradState& state = c10::AutogradState::get_tls_state();
      bool had_threads = state.get_multithreading_enabled();
      OneThread() { state.set_multithreading_enabled(false); }
      ~OneThread() { state.set_multithreading_enabled(had_threads); }
    };
    const OneThread one_thread;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const py::gil_scoped_release no_gil;
    return torch::autograd::grad(roots, wanted, tangents, /*retain_graph=*/false, /*create_graph=*/false,
                                 /*allow_unused=*/true);
  }

  at::Tensor add_tangent(const at::Tensor& root, int place) {
    at::Tensor example;
    {
      const c10::impl::ExcludeDispatchKeyGuard unlogged(
          c10::DispatchKeySet({kBelowAutograd, c10::DispatchKey::Functionalize}));
      example = at::zeros(root.sizes(), at::TensorOptions(root.scalar_type()).device(root.device()));
    }
    tangents_.push_back(
        torchtrace::make_tuple({make_int(log_.add_input(example)), wrap(example), make_int(place)}));
    const at::Tensor tangent = functional::to_functional_tensor(example);
    // The formulas choose between views and copies by strides, and the caller's tangent may have any.
    return example.dim() > 1 ? tangent.clone(c10::MemoryFormat::Contiguous) : tangent;
  }

  // Null for an input.
  const ir::Instruction* definition_of(ir::ValueId id) const {
    const auto found = std::ranges::find_if(function_.instructions, [&](const ir::Instruction& instruction) {
      return std::ranges::count(instruction.results, id) > 0;
    });
    return found == function_.instructions.end() ? nullptr : &*found;
  }

  void append(const char* name, ir::Instruction instruction, std::vector<ir::Parameter> parameters) {
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
    instruction.call = std::make_shared<ir::Call>(ir::Call{op, facts_of(op), std::move(parameters)});
    log_.graph().notes[instruction.call] = {{at::Tensor()}};
    function_.instructions.push_back(std::move(instruction));
  }

  void write_back(ir::ValueId place) {
    using Kind = ir::Instruction::Kind;
    const ir::Parameter operand{.kind = ir::Parameter::Kind::Operand};
    const ir::ValueId last = inputs_[place].last;
    const ir::Instruction* const definition = definition_of(last);
    const int node = definition != nullptr ? definition->node : -1;
    ir::ValueIds operands{place, last};
    // The program can only have written to such a tensor under no_grad.
    if (requires_grad(request_.inputs[place]) && unwrap(request_.inputs[place]).is_leaf()) {
      for (ir::ValueId& id : operands) {
        const ir::ValueId detached = log_.add_like(id, id);
        append("aten::detach", {Kind::View, nullptr, {id}, {detached}, node}, {operand});
        id = detached;
      }
    }
    append("aten::copy_", {Kind::Store, nullptr, operands, {-1}, node},
           {operand, operand, {.constant = false}});
    for (Output& output : std::span(outputs_).first(result_count_)) {
      if (output.id >= 0) output.id = rebased(output.id, last, operands[0]);
    }
  }

  // An output that is a mutated input, or a view of one, must share the caller's memory.
  ir::ValueId rebased(ir::ValueId id, ir::ValueId from, ir::ValueId to) {
    if (id == from) return to;
    const ir::ValueId old_base = function_.values[id].base;
    const ir::ValueId base = old_base < 0 ? old_base : rebased(old_base, from, to);
    if (base == old_base) return id;
    ir::Instruction view = *definition_of(id);
    view.operands[0] = base;
    const auto position = std::ranges::find(view.results, id) - view.results.begin();
    for (ir::ValueId& result : view.results) result = log_.add_like(result, base);
    function_.instructions.push_back(view);
    return view.results[position];
  }

  const Graph& graph_;
  const FunctionalizeRequest& request_;
  KernelLog log_;
  ir::Function& function_;
  std::vector<Input> inputs_;  // by value
  std::unordered_map<PyObject*, ir::ValueId> places_;
  std::vector<Output> outputs_;
  std::size_t result_count_ = 0;  // the outputs that come before the gradients
  std::vector<Ref> tangents_;
};

}  // namespace

Ref functionalize(const Graph& graph, const FunctionalizeRequest& request) {
  if (!Probe::is_available()) {
    return call_python(request.refuse,
                       make_str("another library handles the dispatch keys that recording needs"),
                       make_int(-1));
  }
  return Functionalizer(graph, request).run();
}

}  // namespace torchtrace
