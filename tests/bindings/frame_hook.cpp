// The frame hook with a handler written in Python, for tests.
#include "python/frame_hook.h"

#include <vector>

#include "bindings/bindings.h"
#include "python/objects.h"

namespace torchtrace {
namespace {

thread_local PyObject* python_handler = nullptr;

// The handler returns NotImplemented to decline.
std::optional<Ref> ask_python_handler(PyObject* function, std::span<PyObject* const> arguments) {
  const HookScope unhooked(nullptr);
  std::vector<Ref> items;
  for (PyObject* argument : arguments) items.push_back(Ref::create(argument));
  Ref result = call_python(python_handler, function, torchtrace::make_tuple(items));
  if (result.get() == Py_NotImplemented) return std::nullopt;
  return result;
}

PyObject* call_with_handler(PyObject* /*module*/, PyObject* args) {
  PyObject* handler = nullptr;
  PyObject* callable = nullptr;
  if (PyArg_ParseTuple(args, "OO", &handler, &callable) == 0) return nullptr;
  const HookScope scope(handler == Py_None ? nullptr : ask_python_handler);
  PyObject* outer = std::exchange(python_handler, handler);
  PyObject* result = PyObject_CallNoArgs(callable);
  python_handler = outer;
  return result;
}

PyObject* call_skipping_frame(PyObject* /*module*/, PyObject* args) {
  return at_boundary([&] {
    const std::span<PyObject* const> items = tuple_items(args);
    if (items.empty()) throw_python(PyExc_TypeError, "expected a function");
    return call_unhooked(items[0], items.data() + 1, items.size() - 1, nullptr);
  });
}

PyObject* hook_state(PyObject* /*module*/, PyObject* /*unused*/) {
  return at_boundary([] {
    const bool hooked =
        _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault;
    return steal_or_throw(Py_BuildValue("{sOsOsO}", "installed", make_bool(hooked).get(), "debugged",
                                        make_bool(is_being_debugged()).get(), "stack_low",
                                        make_bool(is_stack_low()).get()));
  });
}

PyMethodDef functions[] = {
    {"_call_with_handler", call_with_handler, METH_VARARGS,
     "_call_with_handler(handler, callable): calls it while handler(function, arguments) is offered frames."},
    {"_call_unhooked", call_skipping_frame, METH_VARARGS,
     "_call_unhooked(function, *args): calls it without offering its own frame."},
    {"_hook_state", hook_state, METH_NOARGS, "_hook_state(): what the hook knows about this thread."},
    {},
};

const Binding binding([](PyObject* module) { check(PyModule_AddFunctions(module, functions)); });

}  // namespace
}  // namespace torchtrace
