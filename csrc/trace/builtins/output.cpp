// print, logging and warnings. They return nothing that the program uses, so they can wait until the graph
// has run, provided that their arguments are kept as they are now.
#include <algorithm>

#include "python/native_function.h"
#include "trace/builtins/builtin.h"
#include "trace/deferred.h"

namespace torchtrace {
namespace {

// Whether the running instruction is in the body of a `try`. The handlers of `with` blocks, and CPython's own
// for cleaning up, are those that take the instruction's offset.
bool is_being_tried(const Frame* frame) {
  for (; frame != nullptr; frame = frame->caller) {
    if (frame->owner != Owner::User) continue;
    const auto& instructions = frame->code->instructions;
    Handler handler = frame->instruction().handler;
    for (std::size_t steps = 0; handler.exists() && steps < instructions.size(); ++steps) {
      if (!handler.pushes_lasti && instructions[handler.target].op == Op::PushExcInfo) return true;
      handler = instructions[handler.target].handler;
    }
  }
  return false;
}

// The first `kept` arguments, and any stream, are passed on as they are.
Value* defer(const Invocation& call, std::size_t kept) {
  Trace& trace = call.trace;
  // logging keeps its handlers' errors to itself.
  if (trace.settings.may_break && PyCFunction_Check(call.callee) && is_being_tried(trace.frame))
    graph_break(Reason::UnknownCall, "output whose failure a `try` would catch");
  Effect effect = {{Ref::create(call.callee), call.args}};
  for (Value*& value : std::span(effect.call.args.positional).subspan(kept)) {
    value = frozen(trace, value);
    if (value == nullptr) return nullptr;
  }
  for (auto& [name, value] : effect.call.args.keywords) {
    if (name != "file"_py) value = frozen(trace, value);
    if (value == nullptr) return nullptr;
  }
  for (const Frame* frame = trace.frame; frame != nullptr; frame = frame->caller) {
    if (frame->owner != Owner::StandIn)
      effect.callers.push_back({frame->code, frame->globals, frame->instruction().position});
  }
  std::ranges::reverse(effect.callers);
  trace.add_effect(std::move(effect));
  return trace.none();
}

Value* trace_print(const Invocation& call) {
  Trace& trace = call.trace;
  Value* stream = call.keyword("file"_py);
  if (stream == nullptr || is_none(stream))
    stream = get_attr(trace, trace.known(global<"sys">()), "stdout"_py);
  // A write method in Python could change what the rest of the trace reads.
  Value* write = type_attribute(trace, type_of(stream), "write"_py);
  if (write == nullptr || type_of(write) != &PyMethodDescr_Type) return nullptr;

  Args args = call.args;
  const std::size_t effect_count = trace.effects.size();
  for (Value*& value : args.positional) {
    Value* copy = frozen(trace, value);
    value = copy != nullptr ? copy : to_text(trace, value, 's');
  }
  if (std::ranges::any_of(std::span(trace.effects).subspan(effect_count), &Effect::is_output))
    unsupported("printing an object whose __str__ prints");
  return defer({trace, call.callee, args, 0, false}, args.positional.size());
}

// `objects` is a list of what the user's code can change when it hears of this call.
void share_with_listeners(Trace& trace, const Ref& objects) {
  for (PyObject* object : tuple_items(trace.keep(steal_or_throw(PySequence_Tuple(objects)))))
    trace.shared_with_listeners.try_emplace(object, trace.current_step());
}

// The program's own code could see or change anything, so it hears of a call on time wherever it can.
void break_for_listener(Trace& trace, PyObject* has_listener, const Values& args) {
  if (!trace.settings.may_break) return;
  Value* answer = trace.read_call(has_listener, args);
  if (answer == nullptr || is_true(trace, answer))
    graph_break(Reason::UnknownCall, "output that a handler or hook of the program's own gets");
}

Value* trace_warn(const Invocation& call) {
  if (can_warning_raise(call.trace)) graph_break(Reason::UnknownCall, "a warning that may be an error");
  break_for_listener(call.trace, global<"torchtrace._tracing.deferred", "has_warning_hook">(), {});
  share_with_listeners(call.trace,
                       call_python(global<"torchtrace._tracing.deferred", "state_of_warning_hooks">()));
  return defer(call, 0);
}

Value* trace_log(const Invocation& call) {
  const bool shows_exception = call.keyword("exc_info"_py) != nullptr;
  if (shows_exception || (call.datum != 0 && !resolve(call[0])->is_outside())) return nullptr;
  Value* logger = call.datum != 0 ? call[0] : call.trace.known(global<"logging", "root">());
  break_for_listener(call.trace, global<"torchtrace._tracing.deferred", "has_log_listener">(), {logger});
  share_with_listeners(
      call.trace,
      call_python(global<"torchtrace._tracing.deferred", "state_of_log_handlers">(), logger->real));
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
