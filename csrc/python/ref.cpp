#include "python/ref.h"

#include <new>

#include "python/objects.h"
#include "python/package.h"

namespace torchtrace {

PythonError::PythonError() {
  if (PyErr_Occurred() == nullptr) PyErr_SetString(PyExc_SystemError, "a call failed without an exception");
#if PY_VERSION_HEX >= 0x030C0000
  exception_ = Ref::steal(PyErr_GetRaisedException());
#else
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback != nullptr) PyException_SetTraceback(value, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  exception_ = Ref::steal(value);
#endif
}

bool PythonError::matches(PyObject* type) const {
  if (PyErr_GivenExceptionMatches(exception_, type) == 0) return false;
  if (type != PyExc_Exception || !Ref::steal(PyException_GetTraceback(exception_))) return true;
  // There is no depth left to ask in, and a handler would have had none to run in.
  if (PyErr_GivenExceptionMatches(exception_, PyExc_RecursionError) != 0) return true;
  return call_python(package::is_from_signal_handler(), exception_).get() != Py_True;
}

void PythonError::restore() const {
#if PY_VERSION_HEX >= 0x030C0000
  PyErr_SetRaisedException(Py_NewRef(exception()));
#else
  PyErr_Restore(Py_NewRef(Py_TYPE(exception())), Py_NewRef(exception()),
                PyException_GetTraceback(exception()));
#endif
}

const char* PythonError::what() const noexcept {
  if (description_.empty()) description_ = type_name(Py_TYPE(exception())) + ": " + str_of(exception());
  return description_.c_str();
}

void drop_error() {
  if (PythonError error; !error.matches(PyExc_Exception)) throw std::move(error);
}

void throw_python(PyObject* type, const std::string& message) {
  PyErr_SetObject(type, make_str(message));
  throw PythonError();
}

void restore_current_exception() noexcept {
  try {
    throw;
  } catch (const PythonError& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  } catch (...) {
    PyErr_SetString(PyExc_SystemError, "unknown C++ exception in torchtrace");
  }
}

}  // namespace torchtrace
