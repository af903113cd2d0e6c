// The function is traced like any other, onto the end of the graph. Then its nodes are cut off, and what they
// use of the rest becomes their inputs.
#include "trace/tensors/subgraphs.h"

#include <algorithm>
#include <array>

#include "fx/fx.h"
#include "python/native_function.h"
#include "python/package.h"
#include "trace/builtins/builtin.h"
#include "trace/effects/states.h"
#include "trace/tensors/recording.h"
#include "trace/tensors/tensors.h"

namespace torchtrace {

// One that is being traced.
class Subgraph {
 public:
  Subgraph(Trace& trace, bool is_transformed)
      : trace_(trace),
        recording_(trace.recording),
        outer_(std::exchange(trace.subgraph, this)),
        is_transformed_(is_transformed || (outer_ != nullptr && outer_->is_transformed_)) {
    for (Tensor* tensor : recording_.tensors) earlier_tensors_.emplace_back(tensor, tensor->node);
  }
  ~Subgraph() { trace_.subgraph = outer_; }
  Subgraph(const Subgraph&) = delete;
  Subgraph& operator=(const Subgraph&) = delete;

  bool is_transformed() const { return is_transformed_; }

  bool has_made(const Value* value) const {
    const auto made = std::span(trace_.values()).subspan(first_value_);
    return !value->is_outside() &&
           std::ranges::find(made, value, [](const auto& each) { return each.get(); }) != made.end();
  }

  // The nodes that computed the example are left out of the subgraph.
  Tensor* add_parameter(Tensor* example, bool requires_grad) {
    require_plain(example);
    auto* parameter = trace_.make<Tensor>(global_type<"torch", "Tensor">());
    parameter->meta = meta_of(trace_, example);
    parameter->meta->requires_grad = requires_grad;
    parameter->meta->is_leaf = true;
    parameter->has_unknown_sizes = example->has_unknown_sizes;
    parameter->unsteady_dims = example->unsteady_dims;
    parameter->node = add_node(
        trace_, {.kind = Node::Kind::Input, .target = Ref::create("operand"_py), .meta = parameter->meta});
    recording_.tensors.push_back(parameter);
    parameters_.push_back(parameter->node);
    return parameter;
  }

  void add_given(Value* value) {
    if (Tensor* tensor = as<Tensor>(value)) require_plain(tensor);
    parameters_.push_back(node_of(trace_, resolve(value)));
  }

  // The transform may run the function any number of times, and Python is not there when it does.
  Value* run_without_effects(Value* function, bool is_grad_enabled) {
    const Modes outer_modes = current_modes();
    Modes modes = outer_modes;
    modes.grad_enabled = is_grad_enabled;
    restore_modes(modes);
    const State before(trace_);
    Value* result = nullptr;
    try {
      result = call(trace_, function, {});
    } catch (const TracedException&) {
      unsupported("a transformed function that raises");
    }
    before.drop_undone_effects();
    if (const auto change = before.first_change())
      unsupported("a side effect in a transformed function (" + *change + ")");
    if (current_modes() != modes) unsupported("a transformed function that leaves a mode changed");
    restore_modes(outer_modes);
    return result;
  }

  void set_output(Value* value) {
    Argument output = to_argument(value);
    recording_.graph.add(
        {.kind = Node::Kind::Output, .target = Ref::create("output"_py), .args = {std::move(output)}});
  }

  // Takes the nodes out of the trace's graph. The result takes the parameters, and then `free`.
  Graph cut(Values& free) {
    std::vector<Node> nodes = split_graph();
    const std::unordered_map<NodeId, NodeId> moved = keep_inputs(nodes);
    const auto node_at = [&](NodeId id) -> const Node& {
      return id < first_node_ ? recording_.graph[id] : nodes[id - first_node_];
    };

    Graph body;
    std::unordered_map<NodeId, NodeId> in_body;
    const auto add_input = [&](NodeId id) {
      const Node& node = node_at(id);
      const Ref name = node.kind == Node::Kind::Input ? node.target : Ref::create("operand"_py);
      in_body.try_emplace(id, body.add({.kind = Node::Kind::Input, .target = name, .meta = node.meta}));
    };
    std::ranges::for_each(parameters_, add_input);
    NodeId first = first_node_;
    for (const NodeId parameter : parameters_) first = std::max(first, parameter + 1);
    for (NodeId id = first; id < first_node_ + std::ssize(nodes); ++id) {
      if (node_at(id).kind == Node::Kind::Input) continue;
      for_each_use(node_at(id), [&](NodeId used) {
        if (in_body.contains(used)) return;
        free.push_back(value_at(moved.contains(used) ? moved.at(used) : used));
        add_input(used);
      });
      in_body[id] = body.add(renumbered(std::move(nodes[id - first_node_]), in_body));
    }
    if (is_transformed_) check_layouts_are_unused(body);
    return body;
  }

 private:
  void require_plain(Tensor* tensor) const {
    if (overrides_torch_functions(trace_, tensor)) unsupported("a transform of a " + type_name(tensor));
  }

  Argument to_argument(Value* value) {
    descend(trace_);
    value = resolve(value);
    const bool is_new = has_made(value);
    if (value->kind == Value::Kind::Tensor && is_new && value->attributes_or_null) {
      const Dict* attributes = value->attributes().dict;
      if (attributes != nullptr && attributes->size > 0) unsupported("a transform's result with attributes");
    }
    if (value->kind == Value::Kind::Tensor || (is_tensor_or_number(value) && is_variable(value)))
      return Argument::of_node(node_of(trace_, value));
    if (value->type == &PyTuple_Type ||
        (is_new && (value->type == &PyList_Type || value->type == &PyDict_Type)))
      return to_structure(trace_, value, [&](Value* part) { return to_argument(part); });
    // A copy would miss later changes.
    const bool is_mutable =
        as<List>(value) != nullptr || as<Dict>(value) != nullptr || as<Set>(value) != nullptr;
    Ref plain = is_mutable ? Ref() : to_plain(trace_, value);
    if (!plain) unsupported("a " + type_name(value) + " that outlives a transformed function");
    return Argument::of_constant(std::move(plain));
  }

  std::vector<Node> split_graph() {
    Graph whole = std::exchange(recording_.graph, {});
    std::vector<Node> tail;
    for (NodeId id = 0; id < first_node_; ++id) recording_.graph.add(std::move(whole[id]));
    for (NodeId id = first_node_; id < whole.size(); ++id) tail.push_back(std::move(whole[id]));
    return tail;
  }

  // Puts the recording back as it was, but for the inputs that the function was first to use. Returns their
  // new numbers.
  std::unordered_map<NodeId, NodeId> keep_inputs(const std::vector<Node>& nodes) {
    std::unordered_map<NodeId, NodeId> moved;
    std::unordered_map<SourceId, NodeId> by_source;
    for (NodeId id = first_node_; id < first_node_ + std::ssize(nodes); ++id) {
      const Node& node = nodes[id - first_node_];
      if (node.kind != Node::Kind::Input || node.origin) continue;  // a parameter has an origin
      const SourceId source = recording_.inputs[first_input_ + moved.size()];
      by_source[source] = moved[id] = recording_.graph.add(node);
    }
    const auto is_cut_off = [&](NodeId id) { return id >= first_node_ && !moved.contains(id); };
    const auto renumber = [&](NodeId& id) { id = id >= first_node_ ? moved.at(id) : id; };
    std::erase_if(recording_.number_nodes, [&](const auto& entry) { return is_cut_off(entry.second); });
    for (auto& entry : recording_.number_nodes) renumber(entry.second);

    const Values used(recording_.tensors.begin() + std::ssize(earlier_tensors_), recording_.tensors.end());
    recording_.tensors.resize(earlier_tensors_.size());
    for (const auto& [tensor, node] : earlier_tensors_) tensor->node = node;
    for (Value* value : used) {
      if (!value->is_outside()) continue;
      recording_.tensors.emplace_back(require<Tensor>(value))->node = by_source.at(value->source);
    }
    recording_.tensor_operations = tensor_operations_;
    recording_.mode_changes.resize(mode_changes_);
    return moved;
  }

  Value* value_at(NodeId node) const {
    if (const auto tensor = std::ranges::find(recording_.tensors, node, &Tensor::node);
        tensor != recording_.tensors.end()) {
      require_plain(*tensor);
      return *tensor;
    }
    const auto number =
        std::ranges::find(recording_.number_nodes, node, &std::pair<const SourceId, NodeId>::second);
    if (number == recording_.number_nodes.end()) unsupported("a transformed function that uses this value");
    const auto has_source = [&](const auto& value) { return value->source == number->first; };
    return as_variable(std::ranges::find_if(trace_.values(), has_source)->get());
  }

  // A batched tensor may be copied by contiguous() where one sample is not, which a later write would show.
  static void check_layouts_are_unused(const Graph& body) {
    const auto may_copy = [](const Node& node) { return node.target.get() == "contiguous"_py; };
    const auto mutates = [](const Node& node) { return node.effects.mutates; };
    const auto first_copy = std::ranges::find_if(body.nodes(), may_copy);
    if (std::any_of(first_copy, body.nodes().end(), mutates))
      unsupported("a write after contiguous() under torch.func");
  }

  Trace& trace_;
  Recording& recording_;
  Subgraph* outer_;
  bool is_transformed_;  // by torch.func
  std::vector<NodeId> parameters_;

  // How far the trace had come.
  std::vector<std::pair<Tensor*, NodeId>> earlier_tensors_;
  std::size_t first_value_ = trace_.values().size();
  NodeId first_node_ = recording_.graph.size();
  std::size_t first_input_ = recording_.inputs.size();
  int tensor_operations_ = recording_.tensor_operations;
  std::size_t mode_changes_ = recording_.mode_changes.size();
};

namespace {

// subgraph(function, given, is_grad_enabled, is_transformed) -> module, free, other
Value* trace_subgraph(const Invocation& call) {
  Trace& trace = call.trace;
  // A mode would also see what the transform itself calls, which of these only vmap's stand-in hides.
  if (!trace.overrides.modes.empty() && trace.frame->code->object->co_name != "vmap"_py)
    unsupported("a transform under a TorchFunctionMode");
  Subgraph subgraph(trace, is_true(trace, call[3]));
  for (Value* tensor : collect(trace, call[1])) subgraph.add_given(require<Tensor>(tensor));
  const Values results = items_of(trace, subgraph.run_without_effects(call[0], is_true(trace, call[2])));
  subgraph.set_output(results[0]);
  const auto is_inner_tensor = [&](const Value* value) {
    return value->kind == Value::Kind::Tensor && subgraph.has_made(value);
  };
  if (leads_to(results[1], is_inner_tensor)) unsupported("a tensor that escapes from a transformed function");
  Values free;
  const Graph body = subgraph.cut(free);
  return trace.tuple({trace.constant(to_fx(body)), trace.tuple(std::move(free)), results[1]});
}

// rehearse(function)
Value* trace_rehearse(const Invocation& call) {
  Subgraph subgraph(call.trace, /*is_transformed=*/false);
  subgraph.run_without_effects(call[0], /*is_grad_enabled=*/false);
  Values free;
  subgraph.cut(free);
  return call.trace.none();
}

Subgraph& current_subgraph(const Trace& trace) {
  if (trace.subgraph == nullptr) unsupported("an intrinsic outside a subgraph");
  return *trace.subgraph;
}

Value* trace_parameter(const Invocation& call) {
  return current_subgraph(call.trace).add_parameter(require<Tensor>(call[0]), is_true(call.trace, call[1]));
}

Value* trace_given(const Invocation& call) {
  current_subgraph(call.trace).add_given(call[0]);
  return call.trace.none();
}

// Any two inputs may share memory.
Value* trace_write_count(const Invocation& call) {
  int count = 0;
  for (Value* value : collect(call.trace, call[0])) {
    if (const Tensor* tensor = as<Tensor>(value))
      count += tensor->base->is_outside() ? call.trace.recording.writes_to_inputs : tensor->base->writes;
  }
  return call.trace.integer(count);
}

Value* trace_operation(const Invocation& call) {
  if (!call.trace.settings.reads_data)
    graph_break(Reason::TensorOperation, "a higher-order operator, which this backend is not given");
  call.trace.recording.reads_data = true;
  return call_torch(call.trace, call.trace.pin(resolve(call[0])), call.args.without_first());
}

Value* trace_is_made_inside(const Invocation& call) {
  return call.trace.boolean(current_subgraph(call.trace).has_made(call[0]));
}

Value* trace_are_transforms_active(const Invocation& call) {
  return call.trace.boolean(call.trace.subgraph != nullptr && call.trace.subgraph->is_transformed());
}

// The guard on a tensor's metadata admits no wrapper.
Value* trace_is_wrapped(const Invocation& call) {
  Tensor* tensor = as<Tensor>(call[0]);
  if (tensor == nullptr || call.trace.subgraph != nullptr) return nullptr;
  meta_of(call.trace, tensor);
  return call.trace.boolean(false);
}

const BuiltinTable subgraphs_table = {
    {"torch._C", "_functorch.is_functorch_wrapped_tensor _functorch.is_batchedtensor", trace_is_wrapped, 1,
     1},
    {package::kIntrinsics, "subgraph", trace_subgraph, 4, 4},
    {package::kIntrinsics, "rehearse", trace_rehearse, 1, 1},
    {package::kIntrinsics, "parameter", trace_parameter, 2, 2},
    {package::kIntrinsics, "is_made_inside", trace_is_made_inside, 1, 1},
    {package::kIntrinsics, "given", trace_given, 1, 1},
    {package::kIntrinsics, "operation", trace_operation, 1, 255},
    {package::kIntrinsics, "write_count", trace_write_count, 1, 1},
    {package::kIntrinsics, "draw_count",
     [](const Invocation& call) { return call.trace.integer(call.trace.recording.random_operations); }, 0, 0},
    {"torch._C", "_are_functorch_transforms_active", trace_are_transforms_active, 0, 0},
};

}  // namespace

void check_question(const Trace& trace, PyObject* name) {
  if (trace.subgraph == nullptr || !trace.subgraph->is_transformed()) return;
  const std::array names = {"grad"_py,    "grad_fn"_py,       "is_contiguous"_py, "is_inference"_py,
                            "is_leaf"_py, "requires_grad"_py, "stride"_py};
  if (std::ranges::find(names, name) != names.end())
    unsupported("asking for ." + str_of(name) + " under torch.func");
}

bool runs_subgraph(PyObject* callee) {
  const auto targets = tuple_items(package::subgraph_targets());
  return std::ranges::find(targets, callee) != targets.end() ||
         PyObject_TypeCheck(callee, (global_type<"torch._ops", "HigherOrderOperator">())) != 0;
}

}  // namespace torchtrace
