#include "trace/tensors/examples.h"

#include <algorithm>
#include <set>

#include "graph/evaluation.h"
#include "python/native_function.h"
#include "torch/function_modes.h"
#include "torch/warnings.h"
#include "trace/protocols/protocols.h"

namespace torchtrace {
namespace {

// Hides what running some nodes does besides computing their values.
class Unnoticed {
 public:
  Unnoticed() = default;
  Unnoticed(const Unnoticed&) = delete;
  Unnoticed& operator=(const Unnoticed&) = delete;
  ~Unnoticed() { random_.restore(); }

 private:
  RandomState random_;
  ModesKept modes_;
  WarningTrap warnings_;
};

// Null if it raises.
Ref try_call(const Node& node, const ValueOf& value_of) {
  try {
    return call_with_arguments(node.kind == Node::Kind::CallFunction ? node.target.get() : nullptr, node,
                               value_of);
  } catch (const PythonError& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return {};
  }
}

Ref harmless_input(const Trace& trace, SourceId source) {
  const Ref& input = trace.examples[source];
  if (!is_tensor_type(Py_TYPE(input.get()))) return input;
  const bool is_written = std::ranges::count(trace.recording.written_inputs, source, &Value::source) > 0;
  return call_python(global<"torch", "Tensor.detach">(), is_written ? copy_of(input) : input);
}

Tensor* input_at(const Trace& trace, NodeId id) {
  const auto earlier = std::span(trace.recording.graph.nodes()).first(id);
  const auto is_input = [](const Node& node) { return node.kind == Node::Kind::Input && !node.origin; };
  const SourceId source = trace.recording.inputs[std::ranges::count_if(earlier, is_input)];
  return *std::ranges::find(trace.recording.tensors, source, &Value::source);
}

Ref guarded_buffer(Trace& trace, Tensor* buffer) {
  Value* number = trace.read_call(global<"torch._C", "TensorBase.item">(), {buffer});
  if (number == nullptr || is_variable(number)) return {};
  trace.pin(number);
  trace.buffers_read.insert(buffer);
  return buffer->real;
}

}  // namespace

bool Preview::catch_up(Trace& trace, const Node& call) {
  const Graph& graph = trace.recording.graph;
  const NodeId first = std::ssize(values_);
  std::vector<NodeId> last_use(graph.size(), -1);
  for (NodeId id = first; id < graph.size(); ++id)
    for_each_use(graph[id], [&](NodeId used) { last_use[used] = id; });
  for (const NodeId id : nodes_at_hand(trace)) last_use[id] = graph.size();
  for_each_use(call, [&](NodeId used) { last_use[used] = graph.size(); });
  for (NodeId id = 0; id < first; ++id) {
    if (last_use[id] < 0 && graph[id].exit.turn >= 0) values_[id] = {};
    if (last_use[id] < 0 || values_[id]) continue;
    values_.clear();
    return catch_up(trace, call);
  }

  const Unnoticed unnoticed;
  restore_modes(trace.guards.modes);
  const ValueOf value_of = [&](NodeId id) { return values_[id]; };
  auto input = trace.recording.inputs.begin();
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const SourceId source = node.kind == Node::Kind::Input ? *input++ : kNoSource;
    if (id < first) {
      if (node.effects.sets_mode) try_call(node, value_of);
      continue;
    }
    if (!values_.emplace_back(source != kNoSource ? harmless_input(trace, source) : try_call(node, value_of)))
      return false;
    for_each_use(node, [&](NodeId used) {
      if (last_use[used] == id && graph[used].exit.turn >= 0) values_[used] = {};
    });
  }
  return true;
}

std::optional<std::vector<Ref>> Preview::operands_of(Trace& trace, const Node& call) {
  const std::size_t written_count = trace.recording.written_inputs.size();
  if (std::exchange(written_count_, written_count) != written_count) values_.clear();
  if (trace.subgraph != nullptr || trace.recording.runs_foreign_code) return std::nullopt;
  const SubclassesDisabled plain_tensors;
  has_failed_ = has_failed_ || !catch_up(trace, call);
  if (has_failed_) return std::nullopt;
  std::vector<Ref> operands;
  for_each_use(call, [&](NodeId used) { operands.push_back(values_[used]); });
  return operands;
}

Ref real_result_of(Trace& trace, const Node& call) {
  if (!trace.settings.real_examples) return {};
  const auto [entry, is_new] =
      trace.settings.real_examples->numbers.try_emplace(trace.recording.graph.size());
  const std::optional<std::vector<Ref>> operands =
      is_new ? trace.preview.operands_of(trace, call) : std::nullopt;
  if (operands) {
    const Unnoticed unnoticed;
    entry->second = try_call(call, [next = operands->begin()](NodeId /*node*/) mutable { return *next++; });
  }
  return entry->second;
}

bool is_setting_in_buffer(const Trace& trace, const Tensor* tensor) {
  const Source& item = trace.guards[tensor->source].source;
  return item.kind == Source::Kind::DictItem && trace.guards[item.base].source.object == "_buffers"_py &&
         trace.settings.reads_buffers && trace.settings.numbers_vary != Variation::Never &&
         product_of(tensor->meta->all_sizes()) == 1 && device_name(*tensor->meta) == "cpu" &&
         !tensor->meta->requires_grad && is_plain_tensor(tensor->real);
}

bool is_literal(const Trace& trace, const Tensor* tensor) {
  const bool may_be_overwritten = trace.recording.writes_to_inputs > 0 || trace.recording.runs_foreign_code;
  return tensor->is_literal && tensor->base->writes == 0 &&
         !(tensor->base->is_outside() && may_be_overwritten);
}

Ref value_of_literal(Trace& trace, Tensor* tensor) {
  if (!is_literal(trace, tensor) || is_autocasting(current_modes())) return {};
  if (tensor->node < 0) return guarded_buffer(trace, tensor);
  const Graph& graph = trace.recording.graph;
  std::map<NodeId, Ref> values;
  for (std::vector<NodeId> pending = {tensor->node}; !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (values.try_emplace(id).second) for_each_use(graph[id], [&](NodeId used) { pending.push_back(used); });
  }
  trace.budget.count_items(values.size());
  const WarningTrap warnings;
  for (auto& [id, value] : values) {
    value = graph[id].kind == Node::Kind::Input
                ? guarded_buffer(trace, input_at(trace, id))
                : try_call(graph[id], [&](NodeId used) { return values.at(used); });
    if (!value) return {};
  }
  return values.at(tensor->node);
}

}  // namespace torchtrace
