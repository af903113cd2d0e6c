#include "bytecode/subscript_caller.h"

#include "python/objects.h"

namespace torchtrace {
namespace {

PyObject* make_call(PyObject* /*caller*/, PyObject* key) {
  PyObject* function = nullptr;
  PyObject* arguments = nullptr;
  PyObject* keywords = nullptr;
  if (PyArg_ParseTuple(key, "OO!O", &function, &PyTuple_Type, &arguments, &keywords) == 0) return nullptr;
  if (!PyTuple_CheckExact(keywords)) return PyObject_Call(function, arguments, nullptr);
  const Py_ssize_t count = PyTuple_GET_SIZE(arguments) - PyTuple_GET_SIZE(keywords);
  if (count < 0) return PyErr_Format(PyExc_TypeError, "more keywords than arguments");
  return PyObject_Vectorcall(function, tuple_items(arguments).data(), count, keywords);
}

PyObject* represent(PyObject* /*caller*/) { return PyUnicode_FromString("<call, keeping the GIL>"); }

}  // namespace

PyObject* subscript_caller() {
  static PyObject* const caller = [] {
    PyType_Slot slots[] = {{Py_mp_subscript, reinterpret_cast<void*>(make_call)},
                           {Py_tp_repr, reinterpret_cast<void*>(represent)},
                           {}};
    PyType_Spec spec = {"torchtrace.SubscriptCaller", sizeof(PyObject), 0, Py_TPFLAGS_DEFAULT, slots};
    return call_python(steal_or_throw(PyType_FromSpec(&spec))).release();
  }();
  return caller;
}

}  // namespace torchtrace
