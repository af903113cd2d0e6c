// Facts about real objects that CPython has no stable way to ask for. None of these runs Python code.
#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "python/ref.h"

namespace torchtrace {

// Whether classmethod binds through the __get__ of what it wraps.
constexpr bool kClassMethodsChain = PY_VERSION_HEX < 0x030D0000;

// What the MRO holds under `name`, borrowed, or null.
inline PyObject* find_in_mro(PyTypeObject* type, PyObject* name) { return _PyType_Lookup(type, name); }

// A class's own namespace.
Ref namespace_of(PyTypeObject* type);

inline bool is_nan(PyObject* object) {
  return PyFloat_Check(object) && std::isnan(PyFloat_AS_DOUBLE(object));
}

bool has_instance_dict(PyTypeObject* type);

// The C function behind a slot wrapper such as object.__getattribute__; null for anything else.
void* wrapped_slot(PyObject* descriptor);

// Which item of a struct sequence, such as torch.return_types.max, a descriptor names.
std::optional<std::size_t> struct_sequence_index(PyObject* descriptor);

// Whether a member or getset descriptor can be assigned to.
bool is_writable(PyObject* descriptor);

// What the collector sees the object refer to.
std::vector<PyObject*> referents(PyObject* object);

// Whether the interpreter has a thread besides this one.
bool has_other_threads();

// Null if the object has none.
PyWeakReference* first_weak_reference(PyObject* object);

// The target of a weak reference, or null if it is gone.
Ref weak_target(PyObject* reference);

}  // namespace torchtrace
