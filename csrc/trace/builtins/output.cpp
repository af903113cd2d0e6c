// print, logging and warnings. They return nothing that the program uses, so they can wait until the graph
// has run, provided that their arguments are kept as they are now.
#include <algorithm>

#include "python/native_function.h"
#include "trace/builtins/builtin.h"
#include "trace/tensors.h"

namespace torchtrace {
namespace {

// A copy that later changes don't reach. Null if showing the value would run the user's code.
Value* frozen(Trace& trace, Value* value) {
  check_stack();
  value = resolve(value);
  if (Tensor* tensor = as<Tensor>(value)) return snapshot(trace, tensor);
  if (value->kind == Value::Kind::Constant || as_class(value) != nullptr || is_enum_member(value))
    return value;
  if (value->type == &PyDict_Type) {
    Dict* copy = make_dict(trace);
    for (const auto [key, item] : entries_of(trace, require<Dict>(value))) {
      Value* kept = as<Constant>(key) != nullptr ? frozen(trace, item) : nullptr;
      if (kept == nullptr) return nullptr;
      dict_set(trace, copy, key, kept);
    }
    return copy;
  }
  if (value->type != &PyList_Type && value->type != &PyTuple_Type &&
      value->type != global_type<"torch", "Size">())
    return nullptr;
  Values items = items_of(trace, value);
  for (Value*& item : items) {
    if ((item = frozen(trace, item)) == nullptr) return nullptr;
  }
  if (value->type == &PyList_Type) return trace.list(std::move(items));
  return trace.tuple(std::move(items), value->type);
}

// The first `kept` arguments, and any stream, are passed on as they are.
Value* defer(const Invocation& call, std::size_t kept) {
  Trace& trace = call.trace;
  Effect effect = {{Ref::create(call.callee), call.args}};
  for (Value*& value : std::span(effect.call.args.positional).subspan(kept)) {
    if ((value = frozen(trace, value)) == nullptr) return nullptr;
  }
  for (auto& [name, value] : effect.call.args.keywords) {
    if (name != "file"_py && (value = frozen(trace, value)) == nullptr) return nullptr;
  }
  for (const Frame* frame = trace.frame; frame != nullptr; frame = frame->caller) {
    if (frame->owner != Owner::StandIn)
      effect.callers.push_back({frame->code, frame->globals, frame->instruction().position});
  }
  std::ranges::reverse(effect.callers);
  trace.effects.push_back(std::move(effect));
  return trace.none();
}

Value* trace_print(const Invocation& call) {
  Trace& trace = call.trace;
  Value* stream = call.keyword("file"_py);
  if (stream == nullptr || is_none(stream))
    stream = get_attr(trace, trace.known(global<"sys">()), "stdout"_py);
  // A write method in Python could change what the rest of the trace reads.
  Value* write = type_attribute(trace, type_of(stream), "write"_py);
  return write != nullptr && type_of(write) == &PyMethodDescr_Type ? defer(call, 0) : nullptr;
}

Value* trace_warn(const Invocation& call) {
  Value* can_raise = call.trace.read_call(global<"torchtrace._rules", "warning_can_raise">(), {});
  if (can_raise == nullptr || is_true(call.trace, can_raise))
    graph_break(Reason::UnknownCall, "a warning that may be an error");
  return defer(call, 0);
}

Value* trace_log(const Invocation& call) {
  const bool shows_exception = call.keyword("exc_info"_py) != nullptr;
  if (shows_exception || (call.datum != 0 && !resolve(call[0])->is_outside())) return nullptr;
  return defer(call, call.datum);
}

const BuiltinTable table = {
    {"builtins", "print", trace_print},
    {"warnings", "warn", trace_warn, 1},
    {"logging", "debug info warning error critical log", trace_log, 1, Builtin::kAnyArguments, 0},
    {"logging", "Logger.debug Logger.info Logger.warning Logger.error Logger.critical Logger.log", trace_log,
     2, Builtin::kAnyArguments, 1},
};

}  // namespace
}  // namespace torchtrace
