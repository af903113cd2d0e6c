#include "python/objects.h"

namespace torchtrace {
namespace {

// Takes the pending exception, and has the main thread raise it when it next looks for signals.
void postpone_interrupt() {
  const auto raise_again = [](void* exception) {
    PythonError(Ref::steal(static_cast<PyObject*>(exception))).restore();
    return -1;
  };
  Ref exception = Ref::create(PythonError().exception());
  if (Py_AddPendingCall(raise_again, exception.get()) == 0) exception.release();
}

std::string text_or_placeholder(PyObject* object, PyObject* (*convert)(PyObject*)) {
  // str() and repr() begin by running signal handlers, whose exceptions must not be lost.
  const bool is_text = convert == PyObject_Str && object != nullptr && PyUnicode_CheckExact(object);
  if (!is_text && PyErr_CheckSignals() < 0) postpone_interrupt();
  const Ref text = is_text ? Ref::create(object) : Ref::steal(convert(object));
  if (!text && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) != 0) postpone_interrupt();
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

Ref tuple_of(std::span<PyObject* const> items) {
  Ref tuple = steal_or_throw(PyTuple_New(std::ssize(items)));
  Py_ssize_t index = 0;
  for (PyObject* item : items) PyTuple_SET_ITEM(tuple.get(), index++, Py_NewRef(item));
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
  // __import__ may have been replaced with Python code, which lets other threads in. One of them could then
  // wait, with the GIL, for a static that this thread is initializing.
  Ref object = Ref::steal(PyImport_GetModule(make_str(module)));
  if (!object && PyErr_Occurred() != nullptr) throw PythonError();
  if (!object || object.get() == Py_None) object = steal_or_throw(PyImport_ImportModule(module));
  while (!path.empty()) {
    const std::size_t dot = std::min(path.find('.'), path.size());
    object = steal_or_throw(PyObject_GetAttr(object, make_str(path.substr(0, dot))));
    path.remove_prefix(std::min(dot + 1, path.size()));
  }
  return object;
}

PyObject* intern(const char* text) { return steal_or_throw(PyUnicode_InternFromString(text)).release(); }

}  // namespace torchtrace
