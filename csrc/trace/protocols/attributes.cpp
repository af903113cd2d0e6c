// Attribute access: __getattribute__ and its fallbacks, descriptors, and their C implementations.
#include "python/introspection.h"
#include "python/native_function.h"
#include "trace/builtins/builtin.h"

namespace torchtrace {
namespace {

// These lookups return null for a missing attribute; an exception is only made if somebody will see it.
using Lookup = Value* (*)(Trace&, Value* owner, PyObject* name);

bool is_data_descriptor(Trace& trace, Value* descriptor) {
  PyTypeObject* type = type_of(descriptor);
  return type != &PyFunction_Type && type_attribute(trace, type, "__get__"_py) != nullptr &&
         (type_attribute(trace, type, "__set__"_py) != nullptr ||
          type_attribute(trace, type, "__delete__"_py) != nullptr);
}

[[noreturn]] void raise_missing(Trace& trace, Value* owner, PyObject* name) {
  if (const Method* method = as<Method>(owner); method != nullptr && method->type == &PyMethod_Type)
    owner = method->function;
  std::string subject = "'" + type_name(owner) + "' object";
  if (PyTypeObject* type = as_class(owner)) subject = "type object '" + type_name(type) + "'";
  if (type_of(owner) == &PyModule_Type)
    subject = "module " + repr_of(attribute(resolve(owner)->real, "__name__"));
  Value* message = trace.string(subject + " has no attribute '" + str_of(name) + "'");
  Value* error = call(trace, trace.known(PyExc_AttributeError), {{message}});
  set_field(trace, error, "name"_py, trace.known(name));
  set_field(trace, error, "obj"_py, owner);
  raise(trace, error);
}

Value* or_missing(Trace& trace, Value* found, Value* owner, PyObject* name) {
  if (found == nullptr) raise_missing(trace, owner, name);
  return found;
}

Value* object_lookup(Trace& trace, Value* owner, PyObject* name) {
  PyTypeObject* type = type_of(owner);
  Value* inherited = type_attribute(trace, type, name);
  if (inherited != nullptr && is_data_descriptor(trace, inherited))
    return bind(trace, inherited, owner, type);
  if (Dict* dict = instance_dict(trace, owner)) {
    if (Value* own = dict_get(trace, dict, trace.known(name))) return own;
  }
  return inherited != nullptr ? bind(trace, inherited, owner, type) : nullptr;
}

Value* class_lookup(Trace& trace, Value* owner, PyObject* name) {
  PyTypeObject* metaclass = type_of(owner);
  Value* from_metaclass = type_attribute(trace, metaclass, name);
  if (from_metaclass == nullptr || !is_data_descriptor(trace, from_metaclass)) {
    if (Value* own = type_attribute(trace, as_class(owner), name))
      return bind(trace, own, nullptr, as_class(owner));
  }
  return from_metaclass != nullptr ? bind(trace, from_metaclass, owner, metaclass) : nullptr;
}

Value* module_lookup(Trace& trace, Value* owner, PyObject* name) {
  if (Value* found = object_lookup(trace, owner, name)) return found;
  Value* fallback = dict_get(trace, instance_dict(trace, owner), trace.known("__getattr__"_py));
  return fallback != nullptr ? call(trace, fallback, {{trace.known(name)}}) : nullptr;
}

Value* super_lookup(Trace& trace, Value* proxy, PyObject* name) {
  PyTypeObject* type = as_class(get_field(trace, proxy, "__self_class__"_py));
  PyTypeObject* start = as_class(get_field(trace, proxy, "__thisclass__"_py));
  Value* found =
      type != nullptr && name != "__class__"_py ? type_attribute_after(trace, type, start, name) : nullptr;
  if (found == nullptr) return object_lookup(trace, proxy, name);
  Value* self = get_field(trace, proxy, "__self__"_py);
  return bind(trace, found, as_class(self) == type ? nullptr : self, type);
}

Value* method_lookup(Trace& trace, Value* owner, PyObject* name) {
  const Method* method = require<Method>(owner);
  const bool is_python = method->type == &PyMethod_Type;
  if (name == "__self__"_py) return method->self;
  if (name == "__func__"_py) return is_python ? method->function : nullptr;
  if (name != "__doc__"_py && find_in_mro(&PyMethod_Type, name) != nullptr)
    return object_lookup(trace, owner, name);
  return find_attr(trace, method->function, name);
}

// A threading.local keeps its attributes in a dict of the running thread's.
void use_dict_of_thread(Trace& trace, Value* local) {
  Dict*& dict = resolve(local)->attributes().dict;
  if (dict != nullptr) return;
  Value* found = trace.read_call(global<"_thread", "_local.__getattribute__">(),
                                 {resolve(local), trace.known("__dict__"_py)});
  if (found == nullptr) unsupported("a threading.local whose __init__ raises");
  dict = require<Dict>(found);
}

Value* thread_local_lookup(Trace& trace, Value* owner, PyObject* name) {
  use_dict_of_thread(trace, owner);
  return name == "__dict__"_py ? instance_dict(trace, owner) : object_lookup(trace, owner, name);
}

Value* constant_lookup(Trace& trace, Value* owner, PyObject* name) {
  // list[int] passes the question on to its class, which is no constant.
  if (PyType_IsSubtype(type_of(owner), &Py_GenericAliasType) != 0 && !str_of(name).starts_with("__"))
    return get_attr(trace, constant_lookup(trace, owner, "__origin__"_py), name);
  return fold(trace, global<"builtins", "getattr">(), {{owner, trace.known(name)}});
}

// The lookup that a __getattribute__ written in C does, or null.
Lookup native_lookup(Value* owner, Value* getattribute) {
  getattribute = resolve(getattribute);
  void* slot = getattribute->is_outside() ? wrapped_slot(getattribute->real) : nullptr;
  const auto is = [&](const PyTypeObject& type) { return slot == reinterpret_cast<void*>(type.tp_getattro); };
  if (as<Method>(owner) != nullptr) return method_lookup;
  if (is(PyBaseObject_Type)) return object_lookup;
  // pybind11's metaclass only differs in leaving methods unbound.
  if ((is(PyType_Type) || is(*Py_TYPE((global<"torch._C", "_SDPBackend">())))) && as_class(owner) != nullptr)
    return class_lookup;
  if (is(PyModule_Type)) return module_lookup;
  if (is(PySuper_Type)) return super_lookup;
  if (is(*global_type<"_thread", "_local">())) return thread_local_lookup;
  return as<Constant>(owner) != nullptr ? constant_lookup : nullptr;
}

Value* call_bound(Trace& trace, Value* method, Value* owner, Values args) {
  return call(trace, bind(trace, method, owner, type_of(owner)), {std::move(args)});
}

Value* lookup(Trace& trace, Value* owner, PyObject* name) {
  PyTypeObject* type = type_of(owner);
  // A module or a class is guarded by its identity, which it keeps when it is given another class.
  if (type == &PyModule_Type ||
      (PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE) == 0 &&
       (as_class(owner) != nullptr || PyType_IsSubtype(type, &PyModule_Type) != 0))) {
    resolve(get_field(trace, owner, "__class__"_py));
  }
  Value* getattribute = type_attribute(trace, type, "__getattribute__"_py);
  try {
    const Lookup native = native_lookup(owner, getattribute);
    Value* found = native != nullptr ? native(trace, owner, name)
                                     : call_bound(trace, getattribute, owner, {trace.known(name)});
    if (found != nullptr) return found;
  } catch (const TracedException& raised) {
    if (!is_exception(trace, raised.exception, PyExc_AttributeError) ||
        type_attribute(trace, type, "__getattr__"_py) == nullptr) {
      throw;
    }
  }
  return call_special(trace, owner, "__getattr__"_py, {trace.known(name)});
}

void object_assign(Trace& trace, Value* owner, PyObject* name, Value* value) {
  Value* inherited = type_attribute(trace, type_of(owner), name);
  if (inherited != nullptr && (type_attribute(trace, type_of(inherited), "__set__"_py) != nullptr ||
                               type_attribute(trace, type_of(inherited), "__delete__"_py) != nullptr)) {
    Value* done = value != nullptr ? call_special(trace, inherited, "__set__"_py, {owner, value})
                                   : call_special(trace, inherited, "__delete__"_py, {owner});
    if (done == nullptr) unsupported("changing the attribute " + str_of(name));
    return;
  }
  Dict* dict = instance_dict(trace, owner);
  Value* key = trace.known(name);
  if (dict == nullptr && inherited != nullptr)
    unsupported("changing the read-only attribute " + str_of(name));
  if (dict == nullptr || (value == nullptr && dict_get(trace, dict, key) == nullptr))
    raise_missing(trace, owner, name);
  if (as_class(owner) == nullptr) {
    dict_set(trace, dict, key, value);
    return;
  }
  dict_store(trace, dict, key, value);
  trace.has_written_to_class = true;
  if (resolve(owner)->is_hollow) return;
  if (value != nullptr) {
    trace.add_effect(find_in_mro(&PyType_Type, "__setattr__"_py), {owner, key, value});
  } else {
    trace.add_effect(find_in_mro(&PyType_Type, "__delattr__"_py), {owner, key});
  }
}

Value* trace_getattribute(const Invocation& call) {
  PyObject* name = name_from(call.trace, call[1]);
  const Lookup native = native_lookup(call[0], call.trace.known(call.callee));
  return native != nullptr ? or_missing(call.trace, native(call.trace, call[0], name), call[0], name)
                           : nullptr;
}

Value* trace_assign(const Invocation& call) {
  const PyTypeObject* type = as_class(call[0]);
  if (type != nullptr && (type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE) != 0) return nullptr;
  object_assign(call.trace, call[0], name_from(call.trace, call[1]), call.optional(2));
  return call.trace.none();
}

Value* trace_thread_local_assign(const Invocation& call) {
  use_dict_of_thread(call.trace, call[0]);
  return name_from(call.trace, call[1]) != "__dict__"_py ? trace_assign(call) : nullptr;
}

Value* trace_getattr(const Invocation& call) {
  PyObject* name = name_from(call.trace, call[1]);
  if (call.size() == 2) return get_attr(call.trace, call[0], name);
  Value* found = find_attr(call.trace, call[0], name);
  return found != nullptr ? found : call[2];
}

Value* trace_hasattr(const Invocation& call) {
  return call.trace.boolean(find_attr(call.trace, call[0], name_from(call.trace, call[1])) != nullptr);
}

Value* trace_setattr(const Invocation& call) {
  set_attr(call.trace, call[0], name_from(call.trace, call[1]), call.optional(2));
  return call.trace.none();
}

// The __get__ methods below take the descriptor, an instance or None, and perhaps the class.

Value* trace_function_get(const Invocation& call) {
  return is_none(call[1]) ? call[0] : make_method(call.trace, call[0], call[1]);
}

Value* trace_optimized_get(const Invocation& call) {
  return is_true(call.trace, get_field(call.trace, call[0], "_binds"_py)) ? trace_function_get(call)
                                                                          : call[0];
}

Value* trace_class_method_get(const Invocation& call) {
  Value* cls = call.size() > 2 ? call[2] : call.trace.class_of(call[1]);
  const bool is_native = type_of(call[0]) == &PyClassMethodDescr_Type;
  Value* function = is_native ? call[0] : get_field(call.trace, call[0], "__func__"_py);
  if (is_native || !kClassMethodsChain ||
      type_attribute(call.trace, type_of(function), "__get__"_py) == nullptr)
    return make_method(call.trace, function, cls);
  return as_class(cls) != nullptr ? bind(call.trace, function, cls, as_class(cls)) : nullptr;
}

Value* trace_property_get(const Invocation& call) {
  if (is_none(call[1])) return call[0];
  Value* getter = get_field(call.trace, call[0], "fget"_py);
  return is_none(getter) ? nullptr : torchtrace::call(call.trace, getter, {{call[1]}});
}

Value* trace_property_set(const Invocation& call) {
  Value* setter = get_field(call.trace, call[0], call.size() == 3 ? "fset"_py : "fdel"_py);
  return is_none(setter) ? nullptr : torchtrace::call(call.trace, setter, call.args.without_first());
}

Value* trace_field_get(const Invocation& call) {
  if (is_none(call[1])) return call[0];
  PyObject* descriptor = call.trace.pin(resolve(call[0]));
  return or_missing(call.trace, read_descriptor(call.trace, call[1], descriptor), call[1],
                    PyDescr_NAME(descriptor));
}

Value* trace_field_set(const Invocation& call) {
  write_descriptor(call.trace, call[1], call.trace.pin(resolve(call[0])), call.optional(2));
  return call.trace.none();
}

// A named tuple's field, which only tells its index through pickling.
Value* trace_tuple_field_get(const Invocation& call) {
  if (is_none(call[1])) return call[0];
  const Ref state = call_python(attribute(call.trace.pin(resolve(call[0])), "__reduce__"));
  const std::size_t index = PyLong_AsSize_t(tuple_items(tuple_items(state)[1])[0]);
  const Values& items = items_of(call.trace, call[1]);
  return index < items.size() ? items[index] : nullptr;
}

const BuiltinTable attributes_table = {
    {"builtins", "getattr", trace_getattr, 2, 3},
    {"builtins", "hasattr", trace_hasattr, 2, 2},
    {"builtins", "setattr", trace_setattr, 3, 3},
    {"builtins", "delattr", trace_setattr, 2, 2},
    {"builtins", "vars", [](const Invocation& call) { return find_attr(call.trace, call[0], "__dict__"_py); },
     1, 1},
    {"builtins", "object.__getattribute__ type.__getattribute__ super.__getattribute__", trace_getattribute,
     2, 2},
    {"types", "ModuleType.__getattribute__", trace_getattribute, 2, 2},
    {"builtins", "object.__setattr__ type.__setattr__", trace_assign, 3, 3},
    {"builtins", "object.__delattr__ type.__delattr__", trace_assign, 2, 2},
    {"_thread", "_local.__setattr__", trace_thread_local_assign, 3, 3},
    {"_thread", "_local.__delattr__", trace_thread_local_assign, 2, 2},
    {"types", "FunctionType.__get__ MethodDescriptorType.__get__ WrapperDescriptorType.__get__",
     trace_function_get, 2, 3},
    {"functools", "_lru_cache_wrapper.__get__", trace_function_get, 2, 3},
    {"torchtrace._C", "Optimized.__get__", trace_optimized_get, 2, 3},
    {"types", "MethodType.__get__", [](const Invocation& call) { return call[0]; }, 2, 3},
    {"types", "MethodType", [](const Invocation& call) { return make_method(call.trace, call[0], call[1]); },
     2, 2},
    {"builtins", "staticmethod.__get__",
     [](const Invocation& call) { return get_field(call.trace, call[0], "__func__"_py); }, 2, 3},
    {"builtins", "classmethod.__get__", trace_class_method_get, 2, 3},
    {"types", "ClassMethodDescriptorType.__get__", trace_class_method_get, 2, 3},
    {"builtins", "property.__get__", trace_property_get, 2, 3},
    {"builtins", "property.__set__ property.__delete__", trace_property_set, 2, 3},
    {"types", "MemberDescriptorType.__get__ GetSetDescriptorType.__get__", trace_field_get, 2, 3},
    {"types",
     "MemberDescriptorType.__set__ GetSetDescriptorType.__set__ MemberDescriptorType.__delete__ "
     "GetSetDescriptorType.__delete__",
     trace_field_set, 2, 3},
    {"collections", "_tuplegetter.__get__", trace_tuple_field_get, 2, 3},
};

}  // namespace

Value* get_attr(Trace& trace, Value* owner, PyObject* name) {
  return or_missing(trace, lookup(trace, owner, name), owner, name);
}

Value* find_attr(Trace& trace, Value* owner, PyObject* name) {
  try {
    return lookup(trace, owner, name);
  } catch (const TracedException& raised) {
    if (!is_exception(trace, raised.exception, PyExc_AttributeError)) throw;
    return nullptr;
  }
}

void set_attr(Trace& trace, Value* owner, PyObject* name, Value* value) {
  if (value != nullptr) {
    call_special(trace, owner, "__setattr__"_py, {trace.known(name), value});
  } else {
    call_special(trace, owner, "__delattr__"_py, {trace.known(name)});
  }
}

Value* bind(Trace& trace, Value* descriptor, Value* instance, PyTypeObject* type) {
  PyTypeObject* kind = type_of(descriptor);
  // None can't be passed to __get__ as an instance, so the commonest descriptors don't go through it.
  if (PyType_HasFeature(kind, Py_TPFLAGS_METHOD_DESCRIPTOR) != 0) {
    return instance != nullptr ? make_method(trace, descriptor, instance) : descriptor;
  }
  if (instance != nullptr && kind == &PyGetSetDescr_Type && is_none(instance))
    return trace.class_of(instance);
  Value* getter = type_attribute(trace, kind, "__get__"_py);
  if (getter == nullptr) return descriptor;
  return call(trace, getter,
              {{descriptor, instance != nullptr ? instance : trace.none(), trace.known(as_object(type))}});
}

Value* make_method(Trace& trace, Value* function, Value* self) {
  const PyTypeObject* kind = type_of(function);
  const bool is_native = kind == &PyMethodDescr_Type || kind == &PyClassMethodDescr_Type;
  PyTypeObject* type = is_native ? &PyCFunction_Type : &PyMethod_Type;
  auto* method =
      trace.make<Method>(kind == &PyWrapperDescr_Type ? global_type<"types", "MethodWrapperType">() : type);
  method->function = function;
  method->self = self;
  return method;
}

PyObject* name_from(Trace& trace, Value* string) {
  if (type_of(string) != &PyUnicode_Type || as<Constant>(string) == nullptr)
    unsupported("a " + type_name(string) + " as a name");
  PyObject* name = Py_NewRef(trace.pin(string));
  PyUnicode_InternInPlace(&name);
  return trace.keep(Ref::steal(name));
}

}  // namespace torchtrace
