#include "trace/protocols/class_statements.h"

#include <algorithm>

#include "python/introspection.h"
#include "python/native_function.h"
#include "trace/builtins/builtin.h"
#include "trace/interpreter.h"
#include "trace/protocols/names.h"
#include "trace/protocols/protocols.h"

namespace torchtrace {
namespace {

// Whether deriving from it runs none of the program's code.
bool is_plain_base(Trace& trace, Value* base) {
  return as_class(base) != nullptr && type_of(base) == &PyType_Type &&
         trace.pin(type_attribute(trace, as_class(base), "__init_subclass__"_py)) ==
             find_in_mro(&PyBaseObject_Type, "__init_subclass__"_py);
}

// type() does more than store it.
bool is_special_member(Trace& trace, PyObject* name, Value* value) {
  const std::array names = {"__class_getitem__"_py, "__init_subclass__"_py, "__new__"_py, "__slots__"_py};
  return std::ranges::find(names, name) != names.end() ||
         (type_of(value) != &PyProperty_Type &&
          type_attribute(trace, type_of(value), "__set_name__"_py) != nullptr);
}

Value* take(Trace& trace, Dict* names, PyObject* name) {
  Value* value = dict_get(trace, names, trace.known(name));
  dict_set(trace, names, trace.known(name), nullptr);
  return value;
}

Ref refuse_call(Positional /*args*/) { throw_python(PyExc_RuntimeError, "a method of a hollow class"); }

// Its members only give it the right slots.
Ref make_hollow(Trace& trace, Value* name, const Values& bases, Dict* names) {
  const Ref members = steal_or_throw(PyDict_New());
  for (const auto& [member, value] : keywords_from(trace, names)) {
    if (is_special_member(trace, member, value)) unsupported("a class statement with " + str_of(member));
    const bool is_shown = as<Constant>(value) != nullptr && str_of(member).starts_with("__");
    check(PyDict_SetItem(members, member,
                         is_shown ? trace.pin(value) : native_function<refuse_call, 0>("member")));
  }
  Ref type = Ref::steal(PyObject_CallFunctionObjArgs(as_object(&PyType_Type), trace.pin(name),
                                                     to_plain(trace, trace.tuple(bases)).get(), members.get(),
                                                     nullptr));
  if (!type) raise(trace, PythonError());
  return type;
}

// __build_class__(body, name, *bases)
Value* trace_build_class(const Invocation& call) {
  Trace& trace = call.trace;
  const Values bases(call.args.positional.begin() + 2, call.args.positional.end());
  if (type_of(call[0]) != &PyFunction_Type ||
      !std::ranges::all_of(bases, [&](Value* base) { return is_plain_base(trace, base); })) {
    unsupported("a class statement with a metaclass or an __init_subclass__");
  }
  Frame& body = *frame_for(trace, call[0]);
  Dict* names = body.names = make_dict(trace);
  enter(trace, body, /*is_direct=*/false);
  run(trace);
  Value* class_cell = take(trace, names, "__classcell__"_py);
  Value* names_cell = take(trace, names, "__classdictcell__"_py);
  Value* qualified_name = take(trace, names, "__qualname__"_py);

  const Ref type = make_hollow(trace, require<Constant>(call[1]), bases, names);
  check(PyObject_SetAttr(type, "__qualname__"_py,
                         name_from(trace, qualified_name != nullptr ? qualified_name : call[1])));
  trace.known(make_tuple({type}));  // the guards only hold a class weakly
  Value* cls = trace.known(type);
  PyObject* key = nullptr;
  PyObject* added = nullptr;
  const Ref space = namespace_of(as_type(type));
  for (Py_ssize_t at = 0; PyDict_Next(space, &at, &key, &added) != 0;) {
    if (dict_get(trace, names, trace.known(key)) == nullptr)
      dict_set(trace, names, trace.known(key), trace.known(added));
  }
  cls->attributes().dict = names;
  cls->is_hollow = trace.has_written_to_class = true;
  if (class_cell != nullptr) set_field(trace, class_cell, "cell_contents"_py, cls);
  if (names_cell != nullptr) set_field(trace, names_cell, "cell_contents"_py, names);
  return cls;
}

// What a new property or method wrapper holds can only be set by this call, so it can't be rebuilt.
Value* initialized(Value* wrapper) {
  if (wrapper->is_outside()) unsupported("initializing a " + type_name(wrapper) + " again");
  wrapper->attributes().recipe = {};
  return wrapper;
}

void copy_attribute(Trace& trace, Value* from, Value* to, PyObject* name) {
  Dict* dict = instance_dict(trace, to);
  if (Value* value = dict != nullptr ? find_attr(trace, from, name) : nullptr)
    dict_set(trace, dict, trace.known(name), value);
}

Value* trace_property_init(const Invocation& call) {
  Value* property = initialized(resolve(call[0]));
  std::size_t position = 0;
  for (PyObject* name : {"fget"_py, "fset"_py, "fdel"_py})
    set_field(call.trace, property, name, ++position < call.size() ? call[position] : call.trace.none());
  if (call.size() > 1) copy_attribute(call.trace, call[1], property, "__doc__"_py);
  return call.trace.none();
}

Value* trace_property_setter(const Invocation& call) {
  Trace& trace = call.trace;
  return torchtrace::call(
      trace, trace.class_of(call[0]),
      {{get_field(trace, call[0], "fget"_py), call[1], get_field(trace, call[0], "fdel"_py)}});
}

Value* trace_wrapper_init(const Invocation& call) {
  Value* wrapper = initialized(resolve(call[0]));
  set_field(call.trace, wrapper, "__func__"_py, call[1]);
  for (PyObject* name : {"__module__"_py, "__name__"_py, "__qualname__"_py, "__doc__"_py})
    copy_attribute(call.trace, call[1], wrapper, name);
  return call.trace.none();
}

const BuiltinTable class_statements_table = {
    {"builtins", "__build_class__", trace_build_class, 2, 255},
    {"builtins", "property.__init__", trace_property_init, 1, 4},
    {"builtins", "property.setter", trace_property_setter, 2, 2},
    {"builtins", "classmethod.__init__ staticmethod.__init__", trace_wrapper_init, 2, 2},
};

}  // namespace

bool run_class_instruction(Trace& trace, const Instruction& instruction) {
  Frame& frame = *trace.frame;
  const std::string opcode = str_of(instruction.object);
  if (opcode == "LOAD_BUILD_CLASS") {
    frame.stack.push_back(load_global(trace, "__build_class__"_py));
    return true;
  }
  if (frame.names == nullptr) return false;
  const auto name = [&] { return PyTuple_GET_ITEM(frame.code->object->co_names, instruction.arg); };
  const auto own = [&](PyObject* key) { return dict_get(trace, frame.names, trace.known(key)); };
  if (opcode == "LOAD_NAME") {
    frame.stack.push_back(own(name()) != nullptr ? own(name()) : load_global(trace, name()));
  } else if (opcode == "STORE_NAME") {
    dict_set(trace, frame.names, trace.known(name()), frame.stack.back());
    frame.stack.pop_back();
  } else if (opcode == "LOAD_LOCALS") {
    frame.stack.push_back(frame.names);
  } else if (opcode == "SETUP_ANNOTATIONS") {
    dict_set(trace, frame.names, trace.known("__annotations__"_py), make_dict(trace));
  } else if (opcode == "LOAD_CLASSDEREF" || opcode == "LOAD_FROM_DICT_OR_DEREF") {
    if (opcode != "LOAD_CLASSDEREF") frame.stack.pop_back();
    Value* value = own(frame.code->local_names[instruction.arg]);
    frame.stack.push_back(
        value != nullptr ? value : get_field(trace, frame.locals[instruction.arg], "cell_contents"_py));
    return frame.stack.back() != nullptr;
  } else {
    return false;
  }
  return true;
}

}  // namespace torchtrace
