#include "trace/tensors/recording.h"

#include <algorithm>
#include <cctype>

#include "guards/explain.h"
#include "python/native_function.h"
#include "trace/tensors/sizes.h"
#include "trace/tensors/tensors.h"

namespace torchtrace {
namespace {

// L['x'] becomes L_x_.
std::string identifier_from(const std::string& name) {
  std::string identifier;
  for (const char letter : name) {
    if (std::isalnum(static_cast<unsigned char>(letter)) != 0) {
      identifier += letter;
    } else if (!identifier.ends_with('_')) {
      identifier += '_';
    }
  }
  return identifier;
}

bool is_visible(const Frame& frame) {
  return frame.owner != Owner::StandIn && frame.owner != Owner::Plumbing;
}

// The module that a frame of Module._call_impl is calling. This adds no guard: it only informs.
const Value* module_called_by(const Frame& frame) {
  if (as_object(frame.code->object) != global<"torch.nn", "Module._call_impl.__code__">()) return nullptr;
  Value* self = frame.locals[0];
  if (self->type != &PyCell_Type) return self;
  if (self->kind == Value::Kind::Unread) self = static_cast<Unread*>(self)->resolved;
  return self == nullptr || self->attributes().fields.empty() ? nullptr : self->attributes().fields[0].second;
}

// The user's stack: the frames of stand-ins and plumbing are left out.
std::shared_ptr<const Origin> origin_of(Trace& trace, Frame* frame) {
  while (frame != nullptr && !is_visible(*frame)) frame = frame->caller;
  if (frame == nullptr) return nullptr;
  if (frame->origin && frame->origin->line == frame->line()) return frame->origin;

  Origin origin;
  if (frame->origin) {
    origin = *frame->origin;
  } else {
    origin = {.caller = origin_of(trace, frame->caller),
              .filename = Ref::create(frame->code->object->co_filename),
              .function = Ref::create(frame->code->object->co_name)};
    for (const Frame* caller = frame->caller; caller != nullptr && !is_visible(*caller);
         caller = caller->caller) {
      if (const Value* module = module_called_by(*caller)) {
        origin.module_class = type_name(module->type);
        origin.module_type = steal_or_throw(PyWeakref_NewRef(as_object(module->type), nullptr));
        origin.module_path =
            module->is_outside() ? source_name(trace.guards, module->source) : origin.module_class;
        break;
      }
    }
  }
  origin.line = frame->line();
  return frame->origin = std::make_shared<const Origin>(std::move(origin));
}

Node located(Trace& trace, Node node) {
  if (trace.recording.graph.size() >= trace.settings.limits.nodes) {
    graph_break(Reason::Limit, "node_limit (" + std::to_string(trace.settings.limits.nodes) + ")");
  }
  node.origin = origin_of(trace, trace.frame);
  return node;
}

NodeId add_input(Trace& trace, SourceId source, std::optional<TensorMeta> meta) {
  trace.recording.inputs.push_back(source);
  const Ref name = make_str(identifier_from(source_name(trace.guards, source)));
  return trace.recording.graph.add({.kind = Node::Kind::Input, .target = name, .meta = std::move(meta)});
}

}  // namespace

NodeId add_node(Trace& trace, Node node) {
  return trace.recording.graph.add(located(trace, std::move(node)));
}

NodeId add_operation(Trace& trace, Node node, bool may_fail) {
  if (trace.updates.first_operation == 0) trace.updates.first_operation = trace.current_step();
  return trace.exits.add_operation(located(trace, std::move(node)), may_fail);
}

NodeId node_of(Trace& trace, Value* value) {
  if (Tensor* tensor = as<Tensor>(value)) {
    if (tensor->node < 0) {
      // With a symbol of its own for each open size, so that a plan can read them all from its inputs.
      const TensorMeta& meta = meta_of(trace, tensor);
      const TensorPattern* guarded = trace.guards[tensor->source].tensor.get();
      tensor->node = add_input(trace, tensor->source,
                               guarded != nullptr && guarded->meta.has_symbols() ? guarded->meta : meta);
      trace.recording.tensors.push_back(tensor);
    }
    return tensor->node;
  }
  const Late* late = as<Late>(value);
  if (late != nullptr && late->node < 0)
    graph_break(Reason::TensorOperation, "data_ptr() is used as a number");
  return late != nullptr ? late->node : number_node(trace, value->source);
}

Argument to_structure(Trace& trace, Value* container, const std::function<Argument(Value*)>& convert) {
  Argument structure;
  Values parts;
  if (Dict* dict = as<Dict>(container)) {
    structure.kind = Argument::Kind::Dict;
    for (const auto [key, item] : entries_of(trace, dict)) parts.insert(parts.end(), {key, item});
  } else if (type_of(container) == &PySlice_Type) {
    structure.kind = Argument::Kind::Slice;
    for (PyObject* name : {"start"_py, "stop"_py, "step"_py})
      parts.push_back(get_field(trace, container, name));
  } else {
    structure.kind = as<List>(container) != nullptr ? Argument::Kind::List : Argument::Kind::Tuple;
    parts = items_of(trace, container);
  }
  trace.budget.count_bytes(parts.size() * sizeof(Argument));
  structure.items.reserve(parts.size());
  for (Value* part : parts) structure.items.push_back(convert(part));
  return structure;
}

NodeId number_node(Trace& trace, SourceId source) {
  Recording& recording = trace.recording;
  if (const auto found = recording.number_nodes.find(source); found != recording.number_nodes.end())
    return found->second;
  recording.is_generalised = true;
  const NodeId computed = size_node(trace, source);
  const NodeId node = computed >= 0 ? computed : add_input(trace, source, std::nullopt);
  recording.graph[node].size = size_of(trace, source);
  return recording.number_nodes[source] = node;
}

}  // namespace torchtrace
