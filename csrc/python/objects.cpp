#include "python/objects.h"

namespace torchtrace {
namespace {

std::string text_or_placeholder(PyObject* object, PyObject* (*convert)(PyObject*)) {
  const Ref text = Ref::steal(convert(object));
  const Ref bytes = Ref::steal(text ? PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace") : nullptr);
  if (bytes) return {PyBytes_AS_STRING(bytes.get()), static_cast<std::size_t>(PyBytes_GET_SIZE(bytes.get()))};
  PyErr_Clear();
  return "<unprintable " + type_name(Py_TYPE(object)) + ">";
}

}  // namespace

Ref make_str(std::string_view text) {
  return steal_or_throw(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

Ref make_tuple(std::span<const Ref> items) {
  Ref tuple = steal_or_throw(PyTuple_New(std::ssize(items)));
  Py_ssize_t index = 0;
  for (const Ref& item : items) PyTuple_SET_ITEM(tuple.get(), index++, Py_NewRef(item.get()));
  return tuple;
}

Ref make_list(std::span<const Ref> items) { return steal_or_throw(PySequence_List(make_tuple(items))); }

std::string str_of(PyObject* object) { return text_or_placeholder(object, PyObject_Str); }
std::string repr_of(PyObject* object) { return text_or_placeholder(object, PyObject_Repr); }
std::string type_name(PyTypeObject* type) { return type->tp_name; }

Ref optional_attribute(PyObject* owner, const char* name) {
  Ref found = Ref::steal(PyObject_GetAttrString(owner, name));
  if (!found) {
    if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0) throw PythonError();
    PyErr_Clear();
  }
  return found;
}

Ref imported(const char* module, std::string_view path) {
  Ref object = steal_or_throw(PyImport_ImportModule(module));
  while (!path.empty()) {
    const std::size_t dot = std::min(path.find('.'), path.size());
    object = steal_or_throw(PyObject_GetAttr(object, make_str(path.substr(0, dot))));
    path.remove_prefix(std::min(dot + 1, path.size()));
  }
  return object;
}

PyObject* intern(const char* text) { return steal_or_throw(PyUnicode_InternFromString(text)).release(); }

}  // namespace torchtrace
