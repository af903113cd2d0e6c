#include "python/words.h"

#include <cstddef>

#include "python/members.h"
#include "python/objects.h"
#include "python/versions.h"

namespace torchtrace {
namespace {

std::optional<Word> if_it_holds(const void* address, const PyObject* expected) {
  const Word word = {address, reinterpret_cast<std::uintptr_t>(expected)};
  return word.holds() ? std::optional(word) : std::nullopt;
}

Word as_it_is(const void* address) {
  Word word = {address, 0};
  std::memcpy(&word.expected, address, sizeof word.expected);
  return word;
}

const PyObject* null_for_none(const PyObject* value) { return value == Py_None ? nullptr : value; }

}  // namespace

Word word_of_type(PyObject* object, const PyTypeObject* type) {
  return {static_cast<const void*>(&object->ob_type), reinterpret_cast<std::uintptr_t>(type)};
}

Word word_of_length(PyObject* container, Py_ssize_t length) {
  const Py_ssize_t* address = PyDict_Check(container) ? &reinterpret_cast<PyDictObject*>(container)->ma_used
                              : PyAnySet_Check(container)
                                  ? &reinterpret_cast<PySetObject*>(container)->used
                                  : &reinterpret_cast<PyVarObject*>(container)->ob_size;
  return {address, static_cast<std::uintptr_t>(length)};
}

std::optional<Word> word_of_version(PyObject* object, std::uint64_t version) {
  if (PyType_Check(object)) {
    // The rest of the word is padding.
    static_assert(offsetof(PyTypeObject, tp_finalize) - offsetof(PyTypeObject, tp_version_tag) ==
                  sizeof(void*));
    if (version_of_type(object) != version) return std::nullopt;
    return as_it_is(&as_type(object)->tp_version_tag);
  }
  static_assert(sizeof version == sizeof(void*));
  if (version_of_dict(object) != version) return std::nullopt;
  return as_it_is(place_of_version(object));
}

std::optional<Word> word_of_instance_dict(PyObject* object, PyObject* dict) {
  if (Py_TYPE(object)->tp_itemsize != 0) return std::nullopt;  // the place would depend on its length
  PyObject** place = _PyObject_GetDictPtr(object);
  return place != nullptr ? if_it_holds(static_cast<const void*>(place), dict) : std::nullopt;
}

std::optional<Word> word_of_field(PyObject* object, PyObject* descriptor, PyObject* value) {
  if (!PyObject_TypeCheck(object, PyDescr_TYPE(descriptor))) return std::nullopt;
  if (Py_IS_TYPE(descriptor, &PyMemberDescr_Type)) {
    const PyMemberDef& member = *reinterpret_cast<PyMemberDescrObject*>(descriptor)->d_member;
    if (member.type != T_OBJECT && member.type != T_OBJECT_EX) return std::nullopt;
    const char* place = reinterpret_cast<const char*>(object) + member.offset;
    return if_it_holds(place, member.type == T_OBJECT ? null_for_none(value) : value);
  }
  const auto pointer = [](PyObject* const& place, const PyObject* expected) {
    return if_it_holds(static_cast<const void*>(&place), expected);
  };
  PyObject* name = PyDescr_NAME(descriptor);
  if (PyDescr_TYPE(descriptor) == &PyBaseObject_Type && name == "__class__"_py)
    return if_it_holds(static_cast<const void*>(&object->ob_type), value);
  if (PyCell_Check(object) && name == "cell_contents"_py)
    return pointer(reinterpret_cast<PyCellObject*>(object)->ob_ref, value);
  if (!PyFunction_Check(object)) return std::nullopt;
  const auto* function = reinterpret_cast<PyFunctionObject*>(object);
  if (name == "__code__"_py) return pointer(function->func_code, value);
  if (name == "__defaults__"_py) return pointer(function->func_defaults, null_for_none(value));
  if (name == "__kwdefaults__"_py) return pointer(function->func_kwdefaults, null_for_none(value));
  return std::nullopt;
}

}  // namespace torchtrace
