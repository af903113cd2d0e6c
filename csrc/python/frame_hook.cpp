#include "python/frame_hook.h"

#include <pthread.h>

#include "python/argument_list.h"
#include "python/c_stack.h"
#include "python/finalization.h"
#include "python/interpreter_frame.h"
#include "python/objects.h"

namespace torchtrace {
namespace {

// Under this much C stack no frame starts. It leaves room for the C code that the last one calls.
constexpr std::size_t kStackReserve = std::size_t{256} * 1024;

struct ThreadHook {
  FrameHandler handler = nullptr;
  PyObject* unhooked = nullptr;           // the function whose next frame is not offered
  InterpreterFrame* forwarded = nullptr;  // the frame that another extension's hook has from us
  bool is_known = false;
};
constinit thread_local ThreadHook this_thread;

// Every way from Python into a long stay in C++ leads through here.
ThreadHook& hook_of_this_thread() {
  ThreadHook& hook = this_thread;
  if (!std::exchange(hook.is_known, true)) park_thread_at_exit();
  return hook;
}

// The GIL guards these.
int active_threads = 0;
_PyFrameEvalFunction predecessor = _PyEval_EvalFrameDefault;
bool is_in_chain = false;  // installed, though perhaps under a later hook that forwards to us

PyObject* evaluate_frame(PyThreadState* thread, InterpreterFrame* frame, int throw_flag) noexcept;

void install() {
  PyInterpreterState* interpreter = PyInterpreterState_Get();
  const _PyFrameEvalFunction current = _PyInterpreterState_GetEvalFrameFunc(interpreter);
  // An earlier hook that restores its own predecessor removes us without notice, hence the second test.
  if (current == evaluate_frame || (is_in_chain && current != _PyEval_EvalFrameDefault)) return;
  predecessor = current;
  is_in_chain = true;
  _PyInterpreterState_SetEvalFrameFunc(interpreter, evaluate_frame);
}

// A later hook is left in place. When it puts ours back, the next frame brings us here again.
void uninstall() {
  PyInterpreterState* interpreter = PyInterpreterState_Get();
  const _PyFrameEvalFunction current = _PyInterpreterState_GetEvalFrameFunc(interpreter);
  if (current == evaluate_frame) _PyInterpreterState_SetEvalFrameFunc(interpreter, predecessor);
  if (current == evaluate_frame || current == _PyEval_EvalFrameDefault) is_in_chain = false;
}

inline FrameHandler replace_handler(FrameHandler& current, FrameHandler handler) {
  const FrameHandler previous = std::exchange(current, handler);
  if (handler != nullptr) {
    if (previous == nullptr) ++active_threads;
    install();
  } else if (previous != nullptr && --active_threads == 0) {
    uninstall();
  }
  return previous;
}

// Only the thread that forks lives on in the child.
const int kForkRegistration =
    pthread_atfork(nullptr, nullptr, [] { active_threads = this_thread.handler != nullptr ? 1 : 0; });

PyObject* forward(PyThreadState* thread, InterpreterFrame* frame, int throw_flag) {
  if (predecessor == _PyEval_EvalFrameDefault) return _PyEval_EvalFrameDefault(thread, frame, throw_flag);
  InterpreterFrame* outer = std::exchange(this_thread.forwarded, frame);
  PyObject* result = predecessor(thread, frame, throw_flag);
  this_thread.forwarded = outer;
  return result;
}

bool has_less_stack_than(std::size_t bytes, std::size_t fraction) {
  const StackRoom room = stack_room();
  return room.left < std::min(bytes, room.total / fraction);
}

// With a hook, each Python call is a C call too, which the recursion limit doesn't expect.
PyObject* overflow(PyThreadState* thread, InterpreterFrame* frame) {
  PyErr_SetString(PyExc_RecursionError, "maximum recursion depth exceeded: the C stack is full");
  if (belongs_to_generator(frame)) return _PyEval_EvalFrameDefault(thread, frame, 1);
  if (is_fresh(frame)) discard_frame(thread, frame);
  return nullptr;
}

std::size_t parameter_count(PyObject* function) {
  const auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(function));
  return code->co_argcount + code->co_kwonlyargcount + ((code->co_flags & CO_VARARGS) != 0 ? 1 : 0) +
         ((code->co_flags & CO_VARKEYWORDS) != 0 ? 1 : 0);
}

// The call's result, null if it raised, or nothing if the handler declines. Not inlined, so that a declined
// frame runs without these buffers under it.
[[gnu::noinline]] std::optional<PyObject*> offer(FrameHandler handler, PyObject* function,
                                                 InterpreterFrame* frame) noexcept {
  try {
    const std::size_t count = parameter_count(function);
    ArgumentList arguments(count);
    read_arguments(frame, arguments.extend(count));
    std::optional<Ref> result = handler(function, arguments.items());
    if (!result) return std::nullopt;
    return result->release();
  } catch (...) {
    restore_current_exception();
    return nullptr;
  }
}

PyObject* evaluate_frame(PyThreadState* thread, InterpreterFrame* frame, int throw_flag) noexcept {
  ThreadHook& hook = hook_of_this_thread();
  // Two hooks can end up as each other's predecessor.
  if (frame == hook.forwarded) return _PyEval_EvalFrameDefault(thread, frame, throw_flag);
  if (active_threads == 0) uninstall();
  if (throw_flag != 0) return forward(thread, frame, throw_flag);
  if (has_less_stack_than(kStackReserve, 4)) return overflow(thread, frame);
  if (hook.handler == nullptr || thread->tracing != 0 || !is_fresh(frame)) return forward(thread, frame, 0);

  PyObject* function = plain_function_of(frame);
  if (function == nullptr) return forward(thread, frame, 0);
  if (function == hook.unhooked) {
    hook.unhooked = nullptr;
    return forward(thread, frame, 0);
  }
  const std::optional<PyObject*> result = offer(hook.handler, function, frame);
  if (!result) return forward(thread, frame, 0);
  discard_frame(thread, frame);
  return *result;
}

bool is_written_in_python(PyObject* callable) {
  if (PyMethod_Check(callable)) callable = PyMethod_GET_FUNCTION(callable);
  if (PyFunction_Check(callable)) return true;
  PyObject* call = _PyType_Lookup(Py_TYPE(callable), "__call__"_py);
  return call != nullptr && PyFunction_Check(call);
}

// From 3.12 on a debugger may use sys.monitoring instead of a trace function, as pdb does in 3.14.
bool has_monitoring_debugger() {
#if PY_VERSION_HEX >= 0x030C0000
  static PyObject* const monitoring = Py_XNewRef(PySys_GetObject("monitoring"));
  if (monitoring == nullptr) return false;
  static PyObject* const get_tool = attribute(monitoring, "get_tool").release();
  static PyObject* const debugger_id = attribute(monitoring, "DEBUGGER_ID").release();
  return call_python(get_tool, debugger_id).get() != Py_None;
#else
  return false;
#endif
}

}  // namespace

HookScope::HookScope(FrameHandler handler)
    : current_(hook_of_this_thread().handler), previous_(replace_handler(current_, handler)) {}

HookScope::~HookScope() { replace_handler(current_, previous_); }

FrameHandler set_frame_handler(FrameHandler handler) {
  return replace_handler(hook_of_this_thread().handler, handler);
}

Ref call_unhooked(PyObject* function, PyObject* const* args, std::size_t nargsf, PyObject* kwnames) {
  ThreadHook& hook = this_thread;
  // Without a handler nothing would take the mark off, and it would hide a later call from inside this one.
  PyObject* outer = std::exchange(hook.unhooked, hook.handler != nullptr ? function : nullptr);
  PyObject* result = PyObject_Vectorcall(function, args, nargsf, kwnames);
  hook.unhooked = outer;
  return steal_or_throw(result);
}

bool has_foreign_hook() {
  const _PyFrameEvalFunction current = _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get());
  return (current == evaluate_frame ? predecessor : current) != _PyEval_EvalFrameDefault;
}

bool is_being_debugged() {
  const PyThreadState* thread = PyThreadState_Get();
  if (thread->c_tracefunc != nullptr && thread->c_traceobj != nullptr &&
      is_written_in_python(thread->c_traceobj)) {
    return true;
  }
  return has_monitoring_debugger();
}

bool is_stack_low() { return has_less_stack_than(4 * kStackReserve, 2); }

}  // namespace torchtrace
