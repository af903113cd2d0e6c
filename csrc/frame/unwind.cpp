#include "frame/unwind.h"

#include <algorithm>

#include "rewrite/resume.h"

namespace torchtrace {
namespace {

PyObject* carrier_class() {
  static PyObject* const type =
      steal_or_throw(PyErr_NewException("torchtrace.Unwinding", PyExc_BaseException, nullptr)).release();
  return type;
}

Ref raise_inside(const Start& start, PyObject* state, PyObject* exception) {
  const Ref values = steal_or_throw(PySequence_List(state));
  // A handler that is about to start must still run, so it gets this exception in place of its own.
  if (start.frames.back().instruction().op == Op::PushExcInfo) {
    const Py_ssize_t top = PyList_GET_SIZE(values.get()) - 1;
    PyObject* displaced = PyList_GET_ITEM(values.get(), top);
    PyException_SetContext(exception, Py_NewRef(displaced));
    // CPython counts on a traceback when it calls __exit__.
    if (!Ref::steal(PyException_GetTraceback(exception)))
      check(PyException_SetTraceback(exception, attribute(displaced, "__traceback__")));
    check(PyList_SetItem(values, top, Py_NewRef(exception)));
    return call_python(make_continuation(start.frames), values);
  }
  check(PyList_Append(values, exception));
  return call_python(make_continuation(start.frames, /*raises=*/true), values);
}

}  // namespace

Ref unwind(const Start& start, PyObject* state, const Ref& failure) {
  const auto has_handler = [](const FrameShape& shape) { return shape.instruction().handler.exists(); };
  if (std::ranges::none_of(start.frames, has_handler)) throw PythonError(failure);
  const bool is_error = PyErr_GivenExceptionMatches(failure, PyExc_Exception) != 0;
  const Ref raised = is_error ? call_python(carrier_class(), failure) : failure;
  try {
    return raise_inside(start, state, raised);
  } catch (const PythonError& error) {
    if (error.exception() != raised.get()) throw;
    throw PythonError(failure);
  }
}

}  // namespace torchtrace
