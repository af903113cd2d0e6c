// Raising and catching. An exception that was raised in the trace has no real traceback, so it may not leave
// the trace: its __traceback__ can't be rebuilt, which moves the break back to the raise.
#include <algorithm>
#include <ranges>

#include "python/introspection.h"
#include "python/native_function.h"
#include "trace/builtins/builtin.h"

namespace torchtrace {
namespace {

bool is_exception_class(PyTypeObject* type) {
  return type != nullptr && PyExceptionClass_Check(as_object(type));
}

// Raising an exception again cuts it out of the chain that becomes its context, so that there is no cycle.
void unlink_context(Trace& trace, Value* link, Value* exception) {
  descend(trace);
  Value* next = get_field(trace, link, "__context__"_py);
  if (next == exception) {
    set_field(trace, link, "__context__"_py, trace.none());
  } else if (!next->is_outside() && !is_none(next)) {
    unlink_context(trace, next, exception);
  }
}

Value* trace_init(const Invocation& call) {
  if (resolve(call[0])->is_outside()) return nullptr;
  set_field(call.trace, call[0], "args"_py, call.trace.tuple(call.args.without_first().positional));
  if (is_exception(call.trace, call[0], PyExc_StopIteration)) {
    set_field(call.trace, call[0], "value"_py, call.size() > 1 ? call[1] : call.trace.none());
  }
  if (is_exception(call.trace, call[0], PyExc_ImportError))
    set_field(call.trace, call[0], "msg"_py, call.size() == 2 ? call[1] : call.trace.none());
  return call.trace.none();
}

// __str__ and __repr__ only depend on the class and the arguments, so a real twin can answer.
Value* trace_text(const Invocation& call) {
  const Ref args = to_plain(call.trace, get_field(call.trace, call[0], "args"_py));
  if (!args) return nullptr;
  PyTypeObject* type = type_of(call[0]);
  const Ref twin = steal_or_throw(as_type(PyExc_BaseException)->tp_new(type, args, nullptr));
  return from_plain(call.trace, call_python(call.callee, twin));
}

Value* trace_exc_info(const Invocation& call) {
  Trace& trace = call.trace;
  Value* exception = handled_exception(trace);
  if (is_none(exception)) return trace.tuple({exception, exception, exception});
  return trace.tuple({trace.class_of(exception), exception, get_field(trace, exception, "__traceback__"_py)});
}

const BuiltinTable exceptions_table = {
    {"builtins",
     "BaseException.__init__ StopIteration.__init__ AttributeError.__init__ NameError.__init__ "
     "ImportError.__init__",
     trace_init, 1, 255},
    {"builtins", "BaseException.__str__ BaseException.__repr__ KeyError.__str__", trace_text, 1, 1},
    {"sys", "exc_info", trace_exc_info, 0, 0},
    {"sys", "exception", [](const Invocation& call) { return handled_exception(call.trace); }, 0, 0},
};

}  // namespace

void mark_raised(Trace& trace, Value* exception, Value* context) {
  exception = resolve(exception);
  if (trace.exits.is_failure(exception)) return;
  if (exception->is_outside()) unsupported("raising an exception that exists already");
  if (context->kind != Value::Kind::Unread && !context->is_outside() && !is_none(context) &&
      context != exception)
    unlink_context(trace, context, exception);
  // Whatever the thread is handling becomes the context unseen: it needs no guard.
  if (context != exception && (context->kind == Value::Kind::Unread || !is_none(context))) {
    set_field(trace, exception, "__context__"_py, context);
  }
  set_field(trace, exception, "__traceback__"_py, trace.make<Object>(&PyTraceBack_Type));
}

void raise(Trace& trace, Value* exception) {
  mark_raised(trace, exception, handled_exception(trace));
  throw TracedException{exception};
}

void raise(Trace& trace, PyObject* type, Values args) {
  raise(trace, call(trace, trace.known(type), {std::move(args)}));
}

void raise(Trace& trace, PyObject* type, const std::string& message) {
  raise(trace, type, Values{trace.string(message)});
}

void raise(Trace& trace, const PythonError& error) {
  if (!error.matches(PyExc_Exception)) throw PythonError(Ref::create(error.exception()));
  Value* args = from_plain(trace, attribute(error.exception(), "args"));
  raise(trace, as_object(Py_TYPE(error.exception())), items_of(trace, args));
}

Value* to_exception(Trace& trace, Value* value) {
  if (is_exception_class(as_class(value))) value = call(trace, value, {});
  if (!is_exception_class(type_of(value))) unsupported("raising a " + type_name(value));
  return value;
}

bool is_exception(Trace& trace, Value* exception, PyObject* type) {
  return has_type(trace, exception, as_type(type));
}

bool matches_exception(Trace& trace, Value* exception, Value* classes) {
  const Values candidates = as<Tuple>(classes) != nullptr ? items_of(trace, classes) : Values{classes};
  if (!std::ranges::all_of(candidates, is_exception_class, as_class))
    unsupported("catching what is not an exception");
  return std::ranges::any_of(candidates,
                             [&](Value* cls) { return has_type(trace, exception, as_class(cls)); });
}

void set_cause(Trace& trace, Value* exception, Value* cause) {
  if (resolve(exception)->is_outside()) return;  // raising it breaks the graph anyway
  set_field(trace, exception, "__cause__"_py, cause);
  set_field(trace, exception, "__suppress_context__"_py, trace.boolean(true));
}

Value* handled_exception(Trace& trace) {
  for (Value* handled : trace.handled_exceptions | std::views::drop(1) | std::views::reverse) {
    if (!is_none(handled)) return handled;
  }
  return trace.handled_exceptions.front();
}

}  // namespace torchtrace
