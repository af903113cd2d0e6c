// Classes: lookups along the MRO, subclass tests, and the making of instances.
#include <algorithm>

#include "python/introspection.h"
#include "python/native_function.h"
#include "trace/builtins/builtin.h"

namespace torchtrace {
namespace {

struct TypeAttributes : std::unordered_map<PyTypeObject*, std::unordered_map<PyObject*, Value*>> {};

bool is_immutable(PyTypeObject* type) { return PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE) != 0; }

// Assigning to __bases__ changes it, so it is guarded.
std::span<PyObject* const> mro_of(Trace& trace, PyTypeObject* type) {
  if (!is_immutable(type)) {
    for (Value* base : items_of(trace, get_field(trace, trace.known(as_object(type)), "__mro__"_py)))
      resolve(base);
  }
  return tuple_items(type->tp_mro);
}

Value* own_attribute(Trace& trace, PyTypeObject* type, PyObject* name) {
  if (!is_immutable(type))
    return dict_get(trace, instance_dict(trace, trace.known(as_object(type))), trace.known(name));
  PyObject* found = PyDict_GetItem(namespace_of(type), name);
  return found != nullptr ? trace.known(found) : nullptr;
}

// isinstance and issubclass take a class, or a tuple or union of them.
template <typename Test>
bool any_class(Trace& trace, Value* classes, const Test& test) {
  descend(trace);
  if (type_of(classes) == global_type<"types", "UnionType">())
    classes = get_attr(trace, classes, "__args__"_py);
  if (as<Tuple>(classes) == nullptr) return test(classes);
  return std::ranges::any_of(items_of(trace, classes),
                             [&](Value* item) { return any_class(trace, item, test); });
}

bool ask_class(Trace& trace, Value* cls, PyObject* question, Value* subject) {
  Value* answer = call_special(trace, cls, question, {subject});
  if (answer == nullptr) unsupported("a " + type_name(cls) + " where a class is expected");
  return is_true(trace, answer);
}

// The nearest base that is written in C, and so decides what an instance is made of.
PyTypeObject* native_base(PyTypeObject* type) {
  const auto python_class_dealloc = global_type<"enum", "Enum">()->tp_dealloc;
  while (type->tp_dealloc == python_class_dealloc && !is_immutable(type)) type = type->tp_base;
  return type;
}

Value* new_exception(Trace& trace, PyTypeObject* type, const Args& args) {
  const auto has_fields_of = [&](PyObject* base) { return PyType_IsSubtype(type, as_type(base)) != 0; };
  // Their constructors take their arguments apart.
  if ((has_fields_of(PyExc_OSError) && args.positional.size() > 1) || has_fields_of(PyExc_UnicodeError) ||
      has_fields_of(PyExc_SyntaxError) || has_fields_of(PyExc_BaseExceptionGroup) ||
      has_fields_of(PyExc_SystemExit)) {
    unsupported("making a " + type_name(type));
  }
  Value* exception = trace.make<Object>(type);
  set_field(trace, exception, "args"_py, trace.tuple(args.positional));
  for (PyObject* name : {"__cause__"_py, "__context__"_py, "__traceback__"_py}) {
    set_field(trace, exception, name, trace.none());
  }
  set_field(trace, exception, "__suppress_context__"_py, trace.boolean(false));
  return exception;
}

Value* new_instance(Trace& trace, PyTypeObject* base, PyTypeObject* type, const Args& args) {
  const auto items = [&] { return args.positional.empty() ? Values() : collect(trace, args.positional[0]); };
  if (base == &PyBaseObject_Type || base == global_type<"types", "SimpleNamespace">() ||
      base == &PyProperty_Type || base == &PyStaticMethod_Type || base == &PyClassMethod_Type)
    return trace.make<Object>(type);
  if (PyType_IsSubtype(base, &PyDict_Type) != 0) return make_dict(trace, type);
  if (base == &PyList_Type || type == global_type<"collections", "deque">()) return trace.make<List>(type);
  if (base == &PySet_Type) return make_set(trace, {}, type);
  if (PyType_IsSubtype(base, as_type(PyExc_BaseException)) != 0) return new_exception(trace, type, args);
  if (base == &PyTuple_Type && args.positional.size() <= 1 && args.keywords.empty())
    return trace.tuple(items(), type);
  return nullptr;
}

// type.__call__
Value* trace_instantiate(const Invocation& call) {
  Trace& trace = call.trace;
  PyTypeObject* type = as_class(call[0]);
  if (type == nullptr) return nullptr;
  Value* constructor = type_attribute(trace, type, "__new__"_py);
  Value* instance = torchtrace::call(trace, bind(trace, constructor, nullptr, type), call.args);
  if (!has_type(trace, instance, type)) return instance;
  Value* initializer = type_attribute(trace, type_of(instance), "__init__"_py);
  Value* result = torchtrace::call(trace, bind(trace, initializer, instance, type_of(instance)),
                                   call.args.without_first());
  if (!is_none(result)) unsupported("an __init__ that returns something");
  return instance;
}

// object.__init__ objects to arguments unless they were meant for an overridden __new__.
Value* trace_object_init(const Invocation& call) {
  const PyTypeObject* type = type_of(call[0]);
  const bool has_arguments = call.size() > 1 || !call.args.keywords.empty();
  const bool tolerates =
      type->tp_init == PyBaseObject_Type.tp_init && type->tp_new != PyBaseObject_Type.tp_new;
  return !has_arguments || tolerates ? call.trace.none() : nullptr;
}

// As mocks and proxies do.
bool may_claim_another_class(Trace& trace, Value* object) {
  return type_of(type_attribute(trace, type_of(object), "__class__"_py)) != &PyGetSetDescr_Type;
}

Value* trace_instance_check(const Invocation& call) {
  Trace& trace = call.trace;
  PyTypeObject* base = as_class(call[0]);
  if (base == nullptr) return nullptr;
  if (has_type(trace, call[1], base)) return trace.boolean(true);
  if (!may_claim_another_class(trace, call[1])) return trace.boolean(false);
  Value* claimed = find_attr(trace, call[1], "__class__"_py);
  return trace.boolean(claimed != nullptr && as_class(claimed) != nullptr &&
                       is_subtype(trace, as_class(claimed), base));
}

Value* trace_subclass_check(const Invocation& call) {
  if (as_class(call[0]) == nullptr || as_class(call[1]) == nullptr) return nullptr;
  return call.trace.boolean(is_subtype(call.trace, as_class(call[1]), as_class(call[0])));
}

// An abstract class can gain subclasses at any time, so the guards ask it again.
Value* trace_abstract_check(const Invocation& call) {
  Value* derived = call.datum != 0 ? call.trace.class_of(call[1]) : resolve(call[1]);
  if (as_class(call[0]) == nullptr || as_class(derived) == nullptr) return nullptr;
  // A hook is asked before inheritance is.
  const bool has_hook = type_of(type_attribute(call.trace, as_class(call[0]), "__subclasshook__"_py)) !=
                        &PyClassMethodDescr_Type;
  if (!has_hook && is_subtype(call.trace, as_class(derived), as_class(call[0])))
    return call.trace.boolean(true);
  if (call.datum != 0 && may_claim_another_class(call.trace, call[1])) return nullptr;
  return call.trace.read_call(global<"_abc", "_abc_subclasscheck">(), {resolve(call[0]), derived});
}

Value* trace_super(const Invocation& call) {
  Trace& trace = call.trace;
  if (call.size() == 2) return make_super(trace, call[0], call[1]);
  const Frame& frame = *trace.frame;
  const auto& names = frame.code->local_names;
  const auto class_cell = std::ranges::find(names, "__class__"_py, &Ref::get);
  if (call.size() != 0 || class_cell == names.end() || frame.code->object->co_argcount == 0) return nullptr;
  Value* self = frame.locals[0];
  const bool self_is_cell = std::ranges::any_of(frame.code->instructions, [](const Instruction& instruction) {
    return instruction.op == Op::MakeCell && instruction.arg == 0;
  });
  if (self_is_cell) self = get_field(trace, self, "cell_contents"_py);
  Value* start = get_field(trace, frame.locals[class_cell - names.begin()], "cell_contents"_py);
  return self != nullptr && start != nullptr ? make_super(trace, start, self) : nullptr;
}

const BuiltinTable classes_table = {
    {"builtins", "type", [](const Invocation& call) { return call.trace.class_of(call[0]); }, 1, 1},
    {"builtins", "type.__call__", trace_instantiate, 1},
    {"builtins", "object.__init__", trace_object_init, 1},
    {"builtins", "super", trace_super, 0, 2},
    {"builtins", "isinstance",
     [](const Invocation& call) { return call.trace.boolean(is_instance(call.trace, call[0], call[1])); }, 2,
     2},
    {"builtins", "issubclass",
     [](const Invocation& call) { return call.trace.boolean(is_subclass(call.trace, call[0], call[1])); }, 2,
     2},
    {"builtins", "type.__instancecheck__", trace_instance_check, 2, 2},
    {"builtins", "type.__subclasscheck__", trace_subclass_check, 2, 2},
    {"builtins", "type.__or__ type.__ror__ type.__repr__ type.mro", trace_pure},
    {"abc", "ABCMeta.__instancecheck__", trace_abstract_check, 2, 2, 1},
    {"abc", "ABCMeta.__subclasscheck__", trace_abstract_check, 2, 2, 0},
};

}  // namespace

Value* type_attribute(Trace& trace, PyTypeObject* type, PyObject* name) {
  if (trace.has_written_to_class && !is_immutable(type))
    return type_attribute_after(trace, type, nullptr, name);
  const auto [entry, is_new] = trace.notes<TypeAttributes>()[type].try_emplace(name);
  if (!is_new) return entry->second;
  if (is_immutable(type)) {
    PyObject* found = find_in_mro(type, name);
    return entry->second = found != nullptr ? trace.known(found) : nullptr;
  }
  const SourceId base = trace.known(as_object(type))->source;
  return entry->second = trace.read({.kind = Source::Kind::TypeAttribute, .base = base, .object = name});
}

Value* type_attribute_after(Trace& trace, PyTypeObject* type, PyTypeObject* after, PyObject* name) {
  bool is_past = after == nullptr;
  for (PyObject* base : mro_of(trace, type)) {
    if (Value* found = is_past ? own_attribute(trace, as_type(base), name) : nullptr) return found;
    is_past = is_past || as_type(base) == after;
  }
  return nullptr;
}

bool is_subtype(Trace& trace, PyTypeObject* type, PyTypeObject* base) {
  if (type == base) return true;
  // New bases can't change what C type a class is built on.
  if (!is_immutable(base)) mro_of(trace, type);
  return PyType_IsSubtype(type, base) != 0;
}

PyTypeObject* as_class(Value* value) {
  value = resolve(value);
  return value->is_outside() && PyType_Check(value->real.get()) ? as_type(value->real) : nullptr;
}

bool is_instance(Trace& trace, Value* value, Value* classes) {
  return any_class(trace, classes, [&](Value* cls) {
    return as_class(cls) == type_of(value) || ask_class(trace, cls, "__instancecheck__"_py, value);
  });
}

bool is_subclass(Trace& trace, Value* derived, Value* classes) {
  return any_class(trace, classes,
                   [&](Value* cls) { return ask_class(trace, cls, "__subclasscheck__"_py, derived); });
}

Value* allocate(Trace& trace, PyTypeObject* base, PyTypeObject* type, const Args& args) {
  if (base == type && is_constant_type(type)) return fold(trace, as_object(type), args);
  const bool has_arguments = !args.positional.empty() || !args.keywords.empty();
  const bool rejects_arguments = base == &PyBaseObject_Type && has_arguments &&
                                 (type->tp_new != base->tp_new || type->tp_init == base->tp_init);
  // Nothing counts references to traced objects, so a finalizer could not be run at the right time.
  const bool is_traceable = native_base(type)->tp_new == base->tp_new && !rejects_arguments &&
                            PyType_HasFeature(type, Py_TPFLAGS_IS_ABSTRACT) == 0 &&
                            type_attribute(trace, type, "__del__"_py) == nullptr;
  Value* instance = is_traceable ? new_instance(trace, base, type, args) : nullptr;
  if (instance == nullptr) graph_break(Reason::UnknownCall, "making a " + type_name(type));
  instance->attributes().recipe = {Ref::create(find_in_mro(base, "__new__"_py)),
                                   {{trace.known(as_object(type))}}};
  return instance;
}

Value* make_super(Trace& trace, Value* start, Value* self) {
  PyTypeObject* base = as_class(start);
  const bool is_for_class =
      base != nullptr && as_class(self) != nullptr && is_subtype(trace, as_class(self), base);
  if (base == nullptr || (!is_for_class && !has_type(trace, self, base)))
    unsupported("super() of an unrelated object");
  Value* proxy = make_object(trace, &PySuper_Type, as_object(&PySuper_Type), {{start, self}});
  set_field(trace, proxy, "__thisclass__"_py, start);
  set_field(trace, proxy, "__self__"_py, self);
  set_field(trace, proxy, "__self_class__"_py, is_for_class ? self : trace.class_of(self));
  return proxy;
}

}  // namespace torchtrace
