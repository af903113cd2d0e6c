// C++ functions as Python callables.
#pragma once

#include <span>

#include "python/objects.h"

namespace torchtrace {

using Positional = std::span<PyObject* const>;

// Describes `Body`, which takes at least `Arity` positional arguments, to CPython.
template <Ref (*Body)(Positional), std::size_t Arity>
PyMethodDef* method_definition(const char* name) {
  constexpr auto entry = +[](PyObject*, PyObject* const* args, Py_ssize_t count) {
    return at_boundary([&] {
      const Positional given(args, static_cast<std::size_t>(count));
      if (given.size() < Arity) throw_python(PyExc_TypeError, "too few arguments");
      return Body(given);
    });
  };
  static PyMethodDef definition = {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry)),
                                   METH_FASTCALL, nullptr};
  return &definition;
}

// The one Python function for `Body`. It is never freed.
template <Ref (*Body)(Positional), std::size_t Arity>
PyObject* native_function(const char* name) {
  static PyObject* const function =
      steal_or_throw(PyCFunction_New((method_definition<Body, Arity>(name)), nullptr)).release();
  return function;
}

template <Ref (*Body)(Positional), std::size_t Arity>
void add_function(PyObject* module, const char* name) {
  check(PyModule_AddObjectRef(module, name, native_function<Body, Arity>(name)));
}

// imported(Module, Path), looked up once and never freed.
template <Literal Module, Literal Path = "">
PyObject* global() {
  static PyObject* object = nullptr;  // no static initializer: an import can release the GIL
  if (object == nullptr) object = imported(Module.text, Path.text).release();
  return object;
}

template <Literal Module, Literal Path>
PyTypeObject* global_type() {
  return as_type(global<Module, Path>());
}

}  // namespace torchtrace
