// print, logging and warnings. They return nothing that the program uses, so they can wait until the graph
// has run, provided that their arguments are kept as they are now.
#include <algorithm>

#include "python/native_function.h"
#include "python/package.h"
#include "trace/builtins/builtin.h"
#include "trace/effects/deferred.h"
#include "trace/effects/handlers.h"

namespace torchtrace {
namespace {

// A print fails if its stream does. No handler will then run, so there may be none but those that restore the
// modes that the graph started in.
Modes modes_after_failed_print(Trace& trace) {
  bool is_in_block = false;
  for (const Frame* frame = trace.frame; frame != nullptr; frame = frame->caller) {
    is_in_block |= frame->instruction().handler.exists();
    if (trace.settings.may_break && frame->owner != Owner::Plumbing && acting_handler(*frame).exists())
      graph_break(Reason::UnknownCall, "output whose failure a `try` or `with` would see");
  }
  if (trace.settings.may_break && handled_exception(trace) != trace.initially_handled)
    graph_break(Reason::UnknownCall, "output while an exception is handled");
  if (trace.settings.may_break && trace.exits.generators_with_cleanup > 0)
    graph_break(Reason::UnknownCall, "output whose failure would close a generator");
  if (is_in_block && trace.is_resumed) graph_break(Reason::UnknownCall, "output in a block that has a break");
  return is_in_block ? trace.guards.modes : current_modes();
}

// Edits to lists are otherwise made last, and would be lost with the print.
void update_lists(Trace& trace) {
  for (List* list : trace.journal.written_lists) {
    trace.budget.count_bytes(list->items.size() * sizeof(Value*));
    trace.add_effect({.call = {Ref::create(as_object(&PyList_Type))},
                      .list = list,
                      .items = list->items,
                      .is_list_loaded = list->is_loaded});
  }
}

// The first `kept` arguments, and any stream, are passed on as they are.
Value* defer(const Invocation& call, std::size_t kept) {
  Trace& trace = call.trace;
  Effect effect = {{Ref::create(call.callee), call.args}};
  // logging and warnings keep their streams' errors to themselves.
  if (call.callee == global<"builtins", "print">()) effect.modes_on_failure = modes_after_failed_print(trace);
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
  if (effect.modes_on_failure && trace.settings.may_break) {
    update_lists(trace);
    trace.journal.has_put_off_print = true;
  }
  if (trace.updates.first_output == 0) trace.updates.first_output = trace.current_step();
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
  const std::size_t effect_count = trace.journal.effects.size();
  for (Value*& value : args.positional) {
    Value* copy = frozen(trace, value);
    value = copy != nullptr ? copy : to_text(trace, value, 's');
  }
  if (std::ranges::any_of(std::span(trace.journal.effects).subspan(effect_count), &Effect::is_output))
    unsupported("printing an object whose __str__ prints");
  return defer({trace, call.callee, args, 0, false}, args.positional.size());
}

// The program's own code could see or change anything, so it hears of a call on time wherever it can.
void break_for_listener(Trace& trace, PyObject* has_listener, const Values& args) {
  if (!trace.settings.may_break) return;
  Value* answer = trace.read_call(has_listener, args);
  if (answer == nullptr || is_true(trace, answer))
    graph_break(Reason::UnknownCall, "output that a handler or hook of the program's own gets");
}

// Otherwise warn raises, which must not be put off.
bool are_arguments_of_warn(const Invocation& call) {
  const auto is_category = [](Value* value) {
    return is_none(value) ||
           (as_class(value) != nullptr && PyType_IsSubtype(as_class(value), as_type(PyExc_Warning)) != 0);
  };
  const auto is_right = [&](const auto& keyword) {
    if (keyword.first == "category"_py) return call.size() < 2 && is_category(keyword.second);
    return keyword.first == "stacklevel"_py && call.size() < 3 && type_of(keyword.second) == &PyLong_Type;
  };
  return call.size() <= 3 && (call.size() < 2 || is_category(call[1])) &&
         (call.size() < 3 || type_of(call[2]) == &PyLong_Type) &&
         std::ranges::all_of(call.args.keywords, is_right);
}

Value* trace_warn(const Invocation& call) {
  if (!are_arguments_of_warn(call)) return nullptr;
  if (can_warning_raise(call.trace)) graph_break(Reason::UnknownCall, "a warning that may be an error");
  break_for_listener(call.trace, package::has_warning_hook(), {});
  share_with_listeners(call.trace, call_python(package::state_of_warning_hooks()));
  return defer(call, 0);
}

Value* trace_log(const Invocation& call) {
  const bool shows_exception = call.keyword("exc_info"_py) != nullptr;
  if (shows_exception || (call.datum != 0 && !resolve(call[0])->is_outside())) return nullptr;
  Value* logger = call.datum != 0 ? call[0] : call.trace.known(global<"logging", "root">());
  break_for_listener(call.trace, package::has_log_listener(), {logger});
  share_with_listeners(call.trace, call_python(package::state_of_log_handlers(), logger->real));
  return defer(call, call.datum);
}

const BuiltinTable output_table = {
    {"builtins", "print", trace_print},
    {"warnings", "warn", trace_warn, 1},
    {"logging", "debug info warning error critical log", trace_log, 1, Builtin::kAnyArguments, 0},
    {"logging", "Logger.debug Logger.info Logger.warning Logger.error Logger.critical Logger.log", trace_log,
     2, Builtin::kAnyArguments, 1},
};

}  // namespace
}  // namespace torchtrace
