// An object's own storage: its __dict__, and the fields that member and getset descriptors expose.
#include <algorithm>

#include "python/introspection.h"
#include "python/native_function.h"
#include "trace/builtins/numpy.h"
#include "trace/effects/lifetimes.h"
#include "trace/protocols/keys.h"
#include "trace/tensors/tensors.h"

namespace torchtrace {
namespace {

bool is_field_descriptor(PyObject* object) {
  return Py_IS_TYPE(object, &PyMemberDescr_Type) || Py_IS_TYPE(object, &PyGetSetDescr_Type);
}

// The C type's own descriptor, even if a subclass has overridden the name.
PyObject* field_descriptor(PyTypeObject* type, PyObject* name) {
  for (; type != nullptr; type = type->tp_base) {
    PyObject* found = find_in_mro(type, name);
    if (found != nullptr && is_field_descriptor(found)) return found;
  }
  unsupported("the field " + str_of(name));
}

// A getset descriptor can compute anything. Those of these types only expose what the object stores.
bool only_reads_storage(PyObject* descriptor) {
  PyTypeObject* owner = PyDescr_TYPE(descriptor);
  if (Py_IS_TYPE(descriptor, &PyMemberDescr_Type))
    return owner != &PyTraceBack_Type && owner != &PyFrame_Type;
  return owner == &PyFunction_Type || owner == &PyType_Type || owner == &PyCell_Type ||
         owner == &PyCFunction_Type || owner == &PyProperty_Type || owner == as_type(PyExc_BaseException) ||
         owner == &PyMethodDescr_Type || owner == &PyWrapperDescr_Type ||
         owner == global_type<"types", "MethodWrapperType">() ||
         owner == global_type<"collections", "deque">();
}

bool is_slot(PyObject* descriptor) {
  return Py_IS_TYPE(descriptor, &PyMemberDescr_Type) &&
         PyType_HasFeature(PyDescr_TYPE(descriptor), Py_TPFLAGS_IMMUTABLETYPE) == 0;
}

bool may_write(Value* owner, PyObject* descriptor) {
  PyTypeObject* declarer = PyDescr_TYPE(descriptor);
  if (is_slot(descriptor) || declarer == &PyCell_Type) return true;
  if (PyDescr_NAME(descriptor) == "__code__"_py || owner->is_outside()) return false;
  return declarer == &PyFunction_Type || declarer == global_type<"collections", "defaultdict">() ||
         PyType_IsSubtype(declarer, as_type(PyExc_BaseException)) != 0;
}

std::pair<PyObject*, Value*>* find_field(Value* owner, PyObject* descriptor) {
  auto& fields = owner->attributes().fields;
  const auto found = std::ranges::find(fields, descriptor, &std::pair<PyObject*, Value*>::first);
  return found != fields.end() ? &*found : nullptr;
}

Value* load_field(Trace& trace, Value* owner, PyObject* descriptor) {
  if (is_slot(descriptor) || owner->type == &PyCell_Type) note_read(trace, owner);
  if (const auto* field = find_field(owner, descriptor)) return field->second;
  if (!owner->is_outside()) {
    if (is_slot(descriptor) || owner->type == &PyCell_Type) return nullptr;
    if (owner->type != &PyFunction_Type)
      unsupported(str_of(PyDescr_NAME(descriptor)) + " of a new " + type_name(owner));
  }
  if (!owner->is_outside() && PyDescr_NAME(descriptor) == "__annotations__"_py &&
      find_in_mro(owner->type, "__annotate__"_py) != nullptr) {
    Value* annotate = get_field(trace, owner, "__annotate__"_py);  // where they are lazy, this computes them
    if (!is_none(annotate)) {
      Value* annotations = call(trace, annotate, {{trace.integer(1)}});
      return owner->attributes().fields.emplace_back(descriptor, annotations).second;
    }
  }
  // A new function has a real twin, which knows the name, docstring and so on that come with its code.
  Value* value =
      owner->is_outside()
          ? trace.read({.kind = Source::Kind::Field, .base = owner->source, .object = descriptor})
          : from_plain(trace, steal_or_throw(PyObject_GetAttr(owner->real, PyDescr_NAME(descriptor))));
  owner->attributes().fields.emplace_back(descriptor, value);
  return value;
}

void store_field(Trace& trace, Value* owner, PyObject* descriptor, Value* value) {
  check_write(trace, owner);
  if (owner->is_outside()) check_replaced_field(trace, owner, descriptor);
  if (auto* field = find_field(owner, descriptor)) {
    if (owner->is_outside()) note_replacement(trace, field->second);
    field->second = value;
  } else {
    owner->attributes().fields.emplace_back(descriptor, value);
  }
  if (!owner->is_outside()) return;
  trace.mark_written(owner);
  if (value != nullptr) {
    trace.add_effect(find_in_mro(Py_TYPE(descriptor), "__set__"_py), {trace.known(descriptor), owner, value});
  } else {
    trace.add_effect(find_in_mro(Py_TYPE(descriptor), "__delete__"_py), {trace.known(descriptor), owner});
  }
}

}  // namespace

Dict* instance_dict(Trace& trace, Value* owner) {
  owner = resolve(owner);
  if (!has_instance_dict(owner->type)) return owner->attributes_or_null ? owner->attributes().dict : nullptr;
  Dict*& dict = owner->attributes().dict;
  if (dict == nullptr) {
    dict = owner->is_outside()
               ? require<Dict>(trace.read({.kind = Source::Kind::InstanceDict, .base = owner->source}))
               : make_dict(trace);
  }
  return dict;
}

Value* get_field(Trace& trace, Value* owner, PyObject* name) {
  owner = resolve(owner);
  return load_field(trace, owner, field_descriptor(owner->type, name));
}

void set_field(Trace& trace, Value* owner, PyObject* name, Value* value) {
  owner = resolve(owner);
  store_field(trace, owner, field_descriptor(owner->type, name), value);
}

Value* read_descriptor(Trace& trace, Value* owner, PyObject* descriptor) {
  owner = resolve(owner);
  PyObject* name = PyDescr_NAME(descriptor);
  if (PyType_IsSubtype(owner->type, PyDescr_TYPE(descriptor)) == 0)
    unsupported("a descriptor of another class");
  if (PyDescr_TYPE(descriptor) == &PyBaseObject_Type) return trace.class_of(owner);
  if (name == "__dict__"_py && has_instance_dict(owner->type)) {
    Dict* dict = instance_dict(trace, owner);
    if (as_class(owner) == nullptr) return dict;
    return make_object(trace, &PyDictProxy_Type, as_object(&PyDictProxy_Type), {{dict}});
  }
  if (is_constant_type(PyDescr_TYPE(descriptor))) {
    return fold(trace, global<"builtins", "getattr">(), {{owner, trace.known(name)}});
  }
  if (Tensor* tensor = as<Tensor>(owner); tensor != nullptr && !is_slot(descriptor)) {
    return tensor_attribute(trace, tensor, name);
  }
  if (Tuple* tuple = as<Tuple>(owner); tuple != nullptr && !tuple->is_outside()) {
    if (const auto index = struct_sequence_index(descriptor)) return tuple->items.at(*index);
  }
  const std::array of_arrays = {"T"_py, "dtype"_py, "ndim"_py, "shape"_py, "size"_py};
  if (is_numpy_value(owner) && std::ranges::count(of_arrays, name) > 0) {
    if (Value* found = call_numpy(trace, global<"builtins", "getattr">(), {{owner, trace.known(name)}}))
      return found;
  }
  if (!only_reads_storage(descriptor) ||
      (owner->is_hollow && (name == "__mro__"_py || name == "__bases__"_py)))
    unsupported("reading " + type_name(owner) + "." + str_of(name));
  return load_field(trace, owner, descriptor);
}

void write_descriptor(Trace& trace, Value* owner, PyObject* descriptor, Value* value) {
  owner = resolve(owner);
  PyObject* name = PyDescr_NAME(descriptor);
  if (Tensor* tensor = as<Tensor>(owner); tensor != nullptr && !is_slot(descriptor) && value != nullptr) {
    set_tensor_attribute(trace, tensor, name, value);
    return;
  }
  if (name == "__traceback__"_py && trace.exits.is_failure(owner)) return;  // the side exit writes that
  if (name == "__dict__"_py || name == "__weakref__"_py || !may_write(owner, descriptor) ||
      PyType_IsSubtype(owner->type, PyDescr_TYPE(descriptor)) == 0 ||
      (value == nullptr && load_field(trace, owner, descriptor) == nullptr)) {
    unsupported("changing " + type_name(owner) + "." + str_of(name));
  }
  const bool is_of_exception = PyDescr_TYPE(descriptor) == as_type(PyExc_BaseException);
  if (is_of_exception && name == "args"_py && (value == nullptr || type_of(value) != &PyTuple_Type))
    unsupported("an exception's args that are not a tuple");
  if (is_of_exception && name == "__cause__"_py)
    set_field(trace, owner, "__suppress_context__"_py, trace.boolean(true));
  store_field(trace, owner, descriptor, value);
}

Value* make_cell(Trace& trace, Value* contents) {
  Value* cell = make_object(trace, &PyCell_Type, as_object(&PyCell_Type), {});
  if (contents != nullptr) set_field(trace, cell, "cell_contents"_py, contents);
  return cell;
}

Value* make_slice(Trace& trace, Value* start, Value* stop, Value* step) {
  Value* slice = make_object(trace, &PySlice_Type, as_object(&PySlice_Type), {{start, stop, step}});
  set_field(trace, slice, "start"_py, start);
  set_field(trace, slice, "stop"_py, stop);
  set_field(trace, slice, "step"_py, step);
  return slice;
}

}  // namespace torchtrace
