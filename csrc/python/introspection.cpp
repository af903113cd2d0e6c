#include "python/introspection.h"

#include "python/members.h"

namespace torchtrace {

Ref namespace_of(PyTypeObject* type) {
#if PY_VERSION_HEX >= 0x030C0000
  return steal_or_throw(PyType_GetDict(type));
#else
  return Ref::create(type->tp_dict);
#endif
}

bool has_instance_dict(PyTypeObject* type) {
  return type->tp_dictoffset != 0 || PyType_HasFeature(type, Py_TPFLAGS_MANAGED_DICT) != 0;
}

void* wrapped_slot(PyObject* descriptor) {
  if (!Py_IS_TYPE(descriptor, &PyWrapperDescr_Type)) return nullptr;
  return reinterpret_cast<PyWrapperDescrObject*>(descriptor)->d_wrapped;
}

std::optional<std::size_t> struct_sequence_index(PyObject* descriptor) {
  if (!Py_IS_TYPE(descriptor, &PyMemberDescr_Type)) return std::nullopt;
  const std::size_t offset = reinterpret_cast<PyMemberDescrObject*>(descriptor)->d_member->offset;
  return (offset - offsetof(PyTupleObject, ob_item)) / sizeof(PyObject*);
}

bool is_writable(PyObject* descriptor) {
  if (Py_IS_TYPE(descriptor, &PyGetSetDescr_Type)) {
    return reinterpret_cast<PyGetSetDescrObject*>(descriptor)->d_getset->set != nullptr;
  }
  return (reinterpret_cast<PyMemberDescrObject*>(descriptor)->d_member->flags & READONLY) == 0;
}

std::vector<PyObject*> referents(PyObject* object) {
  std::vector<PyObject*> found;
  const auto collect = [](PyObject* referent, void* into) {
    static_cast<std::vector<PyObject*>*>(into)->push_back(referent);
    return 0;
  };
  if (PyObject_IS_GC(object) != 0) Py_TYPE(object)->tp_traverse(object, collect, &found);
  return found;
}

bool has_other_threads() {
  return PyThreadState_Next(PyInterpreterState_ThreadHead(PyInterpreterState_Get())) != nullptr;
}

PyWeakReference* first_weak_reference(PyObject* object) {
  if (PyType_Check(object) || PyType_SUPPORTS_WEAKREFS(Py_TYPE(object)) == 0) return nullptr;
  return *reinterpret_cast<PyWeakReference**>(reinterpret_cast<char*>(object) +
                                              Py_TYPE(object)->tp_weaklistoffset);
}

Ref weak_target(PyObject* reference) {
#if PY_VERSION_HEX >= 0x030D0000
  PyObject* target = nullptr;
  check(PyWeakref_GetRef(reference, &target));
  return Ref::steal(target);
#else
  PyObject* target = PyWeakref_GET_OBJECT(reference);
  return target == Py_None ? Ref() : Ref::create(target);
#endif
}

}  // namespace torchtrace
