#include "rewrite/runtime.h"

#include <algorithm>
#include <cstring>

#include "bytecode/writer.h"
#include "python/c_stack.h"
#include "python/frame_hook.h"
#include "python/interrupts.h"
#include "python/introspection.h"
#include "python/native_function.h"

namespace torchtrace::runtime {
namespace {

Ref store_pairs(PyObject* dict, Positional pairs) {
  const auto store = PyODict_Check(dict) ? PyODict_SetItem : PyDict_SetItem;
  for (std::size_t index = 0; index + 1 < pairs.size(); index += 2)
    check(store(dict, pairs[index], pairs[index + 1]));
  return none();
}

Ref run_fill_dict(Positional args) { return store_pairs(args[0], args.subspan(1)); }

Ref run_fill_attributes(Positional args) {
  return store_pairs(steal_or_throw(PyObject_GenericGetDict(args[0], nullptr)), args.subspan(1));
}

Ref run_append_items(Positional args) {
  if (!PyList_Check(args[0])) return call_python(attribute(args[0], "extend"), tuple_of(args.subspan(1)));
  for (PyObject* item : args.subspan(1)) check(PyList_Append(args[0], item));
  return none();
}

// Assigning to an item, unlike removing or inserting one, is allowed while the deque is iterated.
void replace_in_deque(PyObject* deque, Py_ssize_t start, Py_ssize_t count, Positional items) {
  const Py_ssize_t overwritten = std::min(count, std::ssize(items));
  Py_ssize_t at = start;
  for (PyObject* item : items.first(overwritten)) check(PySequence_SetItem(deque, at++, item));
  for (Py_ssize_t left = count - overwritten; left > 0 && at < PyObject_Length(deque); --left)
    check(PySequence_DelItem(deque, at));
  for (PyObject* item : items.subspan(overwritten))
    call_python(attribute(deque, "insert"), make_int(at++), item);
}

Ref run_replace_items(Positional args) {
  const Py_ssize_t start = PyLong_AsSsize_t(args[1]);
  const Py_ssize_t count = PyLong_AsSsize_t(args[2]);
  if (PyList_Check(args[0])) {
    check(PyList_SetSlice(args[0], start, start + count, tuple_of(args.subspan(3))));
  } else {
    replace_in_deque(args[0], start, count, args.subspan(3));
  }
  return none();
}

Ref run_raise_only_item(Positional args) {
  throw PythonError(steal_or_throw(PySequence_GetItem(args[0], 0)));
}

Ref run_raise_interrupt(Positional /*args*/) {
  InterruptHolder::raise_held();
  return none();
}

Ref run_advanced(Positional args) {
  PyTypeObject* type = Py_TYPE(args[0]);
  if (PyList_Check(args[0])) type = &PyList_Type;
  if (PyTuple_Check(args[0])) type = &PyTuple_Type;
  Ref iterator = steal_or_throw(type->tp_iter(args[0]));
  for (long count = PyLong_AsLong(args[1]); count > 0; --count) {
    if (!Ref::steal(PyIter_Next(iterator)) && PyErr_Occurred() != nullptr) throw PythonError();
  }
  return iterator;
}

Ref run_set_handled(Positional args) {
  PyErr_SetHandledException(args[0] == Py_None ? nullptr : args[0]);
  return none();
}

Ref run_with_extras(Positional args) {
  const Py_ssize_t count = PyLong_AsSsize_t(args[2]);
  if (check(PyObject_Length(args[1])) <= count) return Ref::create(args[0]);
  const Ref extras =
      steal_or_throw(PyTuple_GetSlice(steal_or_throw(PySequence_Tuple(args[1])), count, PY_SSIZE_T_MAX));
  return steal_or_throw(PySequence_Concat(
      PyTuple_CheckExact(args[0]) ? Ref::create(args[0]) : tuple_of(args.first(1)), extras));
}

// `bound` is the function, and the bytes of the modes.
PyObject* call_restoring(PyObject* bound, PyObject* args, PyObject* keywords) {
  PyObject* result = PyObject_Call(PyTuple_GET_ITEM(bound, 0), args, keywords);
  if (result != nullptr) return result;
  Modes modes;
  std::memcpy(&modes, PyBytes_AS_STRING(PyTuple_GET_ITEM(bound, 1)), sizeof(modes));
  restore_modes(modes);
  return nullptr;
}

Ref first_argument(Positional args) { return Ref::create(args[0]); }

PyObject* run_written_code(PyObject* function, PyObject* argument) {
  return at_boundary([&] {
    require_stack_room();  // the frames may have been traced on a thread with a larger stack
    // CPython has counted this call as a level of recursion, and will count the frame as another.
    struct Refund {
      Refund() { Py_LeaveRecursiveCall(); }
      ~Refund() {
        if (Py_EnterRecursiveCall("") != 0) PyErr_Clear();
      }
    } const refund;
    return call_unhooked(function, &argument, 1, nullptr);
  });
}

}  // namespace

PyObject* fill_dict() { return native_function<run_fill_dict, 1>("fill_dict"); }
PyObject* fill_attributes() { return native_function<run_fill_attributes, 1>("fill_attributes"); }
PyObject* replace_items() { return native_function<run_replace_items, 3>("replace_items"); }
PyObject* append_items() { return native_function<run_append_items, 1>("append_items"); }
PyObject* raise_only_item() { return native_function<run_raise_only_item, 1>("raise_only_item"); }
PyObject* raise_interrupt() { return native_function<run_raise_interrupt, 0>("raise_interrupt"); }
PyObject* advanced() { return native_function<run_advanced, 2>("advanced"); }
PyObject* set_handled() { return native_function<run_set_handled, 1>("set_handled"); }
PyObject* with_extras() { return native_function<run_with_extras, 3>("with_extras"); }

Ref restoring(const Modes& modes, PyObject* function) {
  static PyMethodDef definition = {
      "print", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_restoring)),
      METH_VARARGS | METH_KEYWORDS, nullptr};
  const Ref bytes =
      steal_or_throw(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&modes), sizeof(modes)));
  return steal_or_throw(PyCFunction_New(&definition, make_tuple({Ref::create(function), bytes})));
}

Ref returning(PyObject* outputs) {
  return steal_or_throw(PyMethod_New(native_function<first_argument, 1>("first_argument"), outputs));
}

Ref callable_for(PyObject* code, PyObject* globals) {
  static PyMethodDef definition = {"rebuilt_frame", run_written_code, METH_O, nullptr};
  return steal_or_throw(PyCFunction_New(&definition, function_for(code, globals)));
}

}  // namespace torchtrace::runtime
