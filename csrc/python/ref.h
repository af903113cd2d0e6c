// Ownership of Python objects, and Python errors as C++ exceptions.
// A raw PyObject* is always borrowed; whatever is owned is held by a Ref.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <exception>
#include <string>
#include <utility>

namespace torchtrace {

class Ref {
 public:
  Ref() = default;
  Ref(const Ref& other) : object_(Py_XNewRef(other.object_)) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  // Takes over a reference that the caller owns.
  static Ref steal(PyObject* object) { return Ref(object); }
  // Makes a new reference to a borrowed object.
  template <typename T>
  static Ref create(T* object) {
    return Ref(Py_XNewRef(reinterpret_cast<PyObject*>(object)));
  }

  PyObject* get() const { return object_; }
  operator PyObject*() const { return object_; }  // NOLINT(google-explicit-constructor)
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  explicit Ref(PyObject* object) : object_(object) {}
  PyObject* object_ = nullptr;
};

// A C API call failed. Constructing one takes the pending exception off the thread.
class PythonError : public std::exception {
 public:
  PythonError();
  explicit PythonError(Ref exception) : exception_(std::move(exception)) {}

  PyObject* exception() const { return exception_; }
  // Like KeyboardInterrupt, what a signal handler raised is no `Exception` here: it says nothing about the
  // call that it interrupted, and must not be caught as that call's failure.
  bool matches(PyObject* type) const;
  // Makes the exception pending again, for the return into CPython.
  void restore() const;
  // "TypeName: message".
  const char* what() const noexcept override;

 private:
  Ref exception_;
  mutable std::string description_;
};

inline Ref steal_or_throw(PyObject* result) {
  if (result == nullptr) throw PythonError();
  return Ref::steal(result);
}

// For C API calls that report failure with a negative number.
template <typename Status>
Status check(Status status) {
  if (status < 0) throw PythonError();
  return status;
}

// Clears the pending exception, but throws an interrupt.
void drop_error();

[[noreturn]] void throw_python(PyObject* type, const std::string& message);

// Turns the C++ exception being handled into a pending Python one.
void restore_current_exception() noexcept;

// Runs `body`, which returns a Ref, where CPython calls us: no C++ exception gets past it.
template <typename Body>
PyObject* at_boundary(Body&& body) noexcept {
  try {
    return std::forward<Body>(body)().release();
  } catch (...) {
    restore_current_exception();
    return nullptr;
  }
}

}  // namespace torchtrace
