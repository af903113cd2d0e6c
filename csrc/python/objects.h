// Everyday operations on real Python objects. They throw PythonError.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "python/ref.h"

namespace torchtrace {

template <typename T>
PyObject* as_object(T* object) {
  return reinterpret_cast<PyObject*>(object);
}
inline PyTypeObject* as_type(PyObject* object) { return reinterpret_cast<PyTypeObject*>(object); }

inline Ref none() { return Ref::create(Py_None); }
inline Ref make_bool(bool value) { return Ref::create(value ? Py_True : Py_False); }
inline Ref make_int(long long value) { return steal_or_throw(PyLong_FromLongLong(value)); }
Ref make_str(std::string_view text);
Ref make_tuple(std::span<const Ref> items);
inline Ref make_tuple(std::initializer_list<Ref> items) { return make_tuple(std::span(items)); }
Ref tuple_of(std::span<PyObject* const> items);
Ref make_list(std::span<const Ref> items);

// The items of a tuple.
inline std::span<PyObject* const> tuple_items(PyObject* tuple) {
  return {PySequence_Fast_ITEMS(tuple), static_cast<std::size_t>(PyTuple_GET_SIZE(tuple))};
}

// These three never throw: text that can't be had is replaced by a description.
std::string str_of(PyObject* object);
std::string repr_of(PyObject* object);
std::string type_name(PyTypeObject* type);

inline Ref attribute(PyObject* owner, const char* name) {
  return steal_or_throw(PyObject_GetAttrString(owner, name));
}
// Null when there is no such attribute.
Ref optional_attribute(PyObject* owner, const char* name);
// imported("torch._C", "TensorBase.add") imports the module and follows the dotted path.
Ref imported(const char* module, std::string_view path = "");

template <typename... Args>
Ref call_python(PyObject* callable, const Args&... args) {
  PyObject* slots[] = {nullptr, static_cast<PyObject*>(args)...};
  return steal_or_throw(
      PyObject_Vectorcall(callable, slots + 1, sizeof...(Args) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr));
}

// A string that is never freed, so that it is safe in a static.
PyObject* intern(const char* text);

template <std::size_t Size>
struct Literal {
  constexpr Literal(const char (&literal)[Size]) {  // NOLINT(google-explicit-constructor)
    std::copy_n(literal, Size, text);
  }
  char text[Size]{};
};

// "name"_py is the interned Python string, made once.
template <Literal Text>
PyObject* operator""_py() {
  static PyObject* const interned = intern(Text.text);
  return interned;
}

}  // namespace torchtrace
