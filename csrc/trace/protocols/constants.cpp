// Between traced values and real Python data, and evaluation of pure functions while tracing.
#include <algorithm>

#include "python/frame_hook.h"
#include "python/native_function.h"
#include "python/package.h"
#include "trace/builtins/numpy.h"
#include "trace/protocols/protocols.h"
#include "trace/rules.h"
#include "trace/tensors/checks.h"
#include "trace/tensors/late.h"

namespace torchtrace {
namespace {

// A real container takes as long to make as this many items take to visit. That bounds their memory too.
constexpr std::size_t kItemsPerCopy = 8;

bool is_plain_tuple_type(PyTypeObject* type) {
  return type == &PyTuple_Type || type == global_type<"torch", "Size">();
}

Ref plain_tuple(Trace& trace, const Values& values) {
  std::vector<Ref> items;
  for (Value* value : Values(values)) {
    if (!items.emplace_back(to_plain(trace, value))) return {};
  }
  return torchtrace::make_tuple(items);
}

Ref plain_dict(Trace& trace, Dict* dict) {
  Ref result = steal_or_throw(PyDict_New());
  for (const auto [key, value] : entries_of(trace, dict)) {
    const Ref pair = plain_tuple(trace, {key, value});
    if (!pair) return {};
    check(PyDict_SetItem(result, tuple_items(pair)[0], tuple_items(pair)[1]));
  }
  return result;
}

Ref converted(PyTypeObject* type, const Ref& tuple) {
  return !tuple || type == &PyTuple_Type ? tuple : call_python(as_object(type), tuple);
}

Values values_from(Trace& trace, PyObject* iterable) {
  Values values;
  const Ref items = steal_or_throw(PySequence_Tuple(iterable));
  for (PyObject* item : tuple_items(items)) values.push_back(from_plain(trace, item));
  return values;
}

// Leaves the computation to the guards, which do it on each call, if an argument varies.
Value* fold_on_each_call(Trace& trace, PyObject* function, const Args& args) {
  const auto is_constant = [](Value* value) { return as<Constant>(value) != nullptr; };
  if (!args.keywords.empty() || !std::ranges::all_of(args.positional, is_constant) ||
      std::ranges::none_of(args.positional, is_variable)) {
    return nullptr;
  }
  Value* result = trace.read_call(function, args.positional);
  return result != nullptr && is_constant_type(result->type) ? as_variable(result) : nullptr;
}

thread_local bool has_met_a_method = false;

// Enum members and classes count as plain data, but a method that the program gave them may read anything.
std::optional<Ref> refuse_methods(PyObject* function, Positional arguments) {
  const HookScope unhooked(nullptr);
  if (arguments.empty() ||
      !(PyType_Check(arguments[0]) || PyObject_TypeCheck(arguments[0], (global_type<"enum", "Enum">()))) ||
      owner_of(decode(PyFunction_GET_CODE(function))) != Owner::User) {
    return std::nullopt;
  }
  has_met_a_method = true;
  throw_python(PyExc_RuntimeError, "this method has to be traced");
}

// Null if it would run such a method. Our own functions are trusted with classes.
Ref call_if_pure(Trace& trace, PyObject* function, PyObject* positional, PyObject* keywords) {
  has_met_a_method = false;
  try {
    const HookScope watch(PyFunction_Check(function) ? nullptr : refuse_methods);
    Ref result = steal_or_throw(PyObject_Call(function, positional, keywords));
    return has_met_a_method ? Ref() : result;
  } catch (const PythonError& error) {
    if (!has_met_a_method) raise(trace, error);
    return {};
  }
}

// What was folded without one of the program's methods is wrong once the class has been given one.
void guard_special_methods(Trace& trace, PyTypeObject* type) {
  for (PyObject* name : tuple_items(package::folded_methods())) {
    if (Value* method = type_attribute(trace, type, name)) trace.pin(method);
  }
}

Ref list_of(Positional items) { return steal_or_throw(PySequence_List(tuple_of(items))); }

}  // namespace

void descend(Trace& trace) {
  trace.budget.count_items(1);
  if (is_stack_low()) unsupported("recursion too deep to trace");
}

bool is_variable(Value* value) {
  const Constant* constant = as<Constant>(value);
  return constant != nullptr && constant->is_variable && !constant->is_pinned;
}

Value* as_variable(Value* unread) {
  if (unread->kind == Value::Kind::Unread) static_cast<Unread*>(unread)->is_variable = true;
  return unread;
}

bool is_enum_member(Value* value) {
  return resolve(value)->is_outside() && PyType_IsSubtype(type_of(value), global_type<"enum", "Enum">()) != 0;
}

Ref to_plain(Trace& trace, Value* value) {
  descend(trace);
  value = resolve(settled(trace, value));
  PyTypeObject* type = value->type;
  if (is_enum_member(value)) guard_special_methods(trace, type);
  if (value->kind == Value::Kind::Constant || as_class(value) != nullptr || is_enum_member(value)) {
    return Ref::create(trace.pin(value));
  }
  trace.budget.count_items(kItemsPerCopy);
  if (is_plain_tuple_type(type) || type == &PyList_Type)
    return converted(type, plain_tuple(trace, items_of(trace, value)));
  if (type == &PyDict_Type) return plain_dict(trace, require<Dict>(value));
  if (type == &PySet_Type || type == &PyFrozenSet_Type) {
    Set* set = require<Set>(value);
    return plain_tuple(trace, items_of(trace, set)) ? Ref::create(keys_of(trace, set)) : Ref();
  }
  if (type == &PySlice_Type) {
    const Ref parts =
        plain_tuple(trace, {get_field(trace, value, "start"_py), get_field(trace, value, "stop"_py),
                            get_field(trace, value, "step"_py)});
    return parts ? steal_or_throw(PyObject_Call(as_object(type), parts, nullptr)) : Ref();
  }
  return {};
}

Value* from_plain(Trace& trace, PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  if (is_constant_type(type)) return trace.constant(Ref::create(object));
  if (is_plain_tuple_type(type)) return trace.tuple(values_from(trace, object), type);
  if (type == &PyList_Type) return trace.list(values_from(trace, object));
  if (PyAnySet_CheckExact(object)) return make_set(trace, values_from(trace, object), type);
  if (type == &PyDict_Type) {
    Dict* dict = make_dict(trace);
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(object, &at, &key, &value) != 0;) {
      dict_set(trace, dict, from_plain(trace, key), from_plain(trace, value));
    }
    return dict;
  }
  if (PyType_Check(object) || PyObject_TypeCheck(object, (global_type<"enum", "Enum">())))
    return trace.known(object);
  unsupported("a result of type " + type_name(type));
}

Value* with_source(Trace& trace, Value* value) {
  descend(trace);
  if (value->is_outside() ? !resolve(value)->is_written : value->kind == Value::Kind::Constant)
    return resolve(value);
  if (value->is_outside()) return nullptr;
  const bool is_list = value->type == &PyList_Type;
  const bool is_slice = value->type == &PySlice_Type;
  if (!is_list && !is_slice && !is_plain_tuple_type(value->type) && !is_address(value)) return nullptr;
  Values parts =
      is_address(value) || is_slice ? value->attributes().recipe.args.positional : items_of(trace, value);
  if (is_address(value))
    return parts[0]->is_outside() ? trace.read_call(global<"builtins", "id">(), parts) : nullptr;
  for (Value*& part : parts) {
    part = with_source(trace, part);
    if (part == nullptr) return nullptr;
  }
  if (is_slice) return trace.read_call(as_object(&PySlice_Type), parts);
  Value* twin = trace.read_call(
      is_list ? native_function<list_of, 0>("list_of") : native_function<tuple_of, 0>("tuple_of"), parts);
  return is_list || value->type == &PyTuple_Type ? twin : trace.read_call(as_object(value->type), {twin});
}

Value* try_fold(Trace& trace, PyObject* function, const Args& args) {
  if (Value* result = fold_on_each_call(trace, function, args)) return result;
  if (Value* result = compute_late(trace, function, args)) return result;
  if (std::ranges::any_of(args.positional, is_numpy_value)) return call_numpy(trace, function, args);
  const Ref positional = plain_tuple(trace, args.positional);
  if (!positional) return nullptr;
  Ref keywords;
  for (const auto& [name, value] : args.keywords) {
    const Ref plain = to_plain(trace, value);
    if (!plain) return nullptr;
    if (!keywords) keywords = steal_or_throw(PyDict_New());
    check(PyDict_SetItem(keywords, name, plain));
  }
  const Ref result = call_if_pure(trace, function, positional, keywords);
  return result ? from_plain(trace, result) : nullptr;
}

Value* fold(Trace& trace, PyObject* function, const Args& args) {
  if (Value* result = try_fold(trace, function, args)) return result;
  const std::string name = str_of(attribute(function, "__name__")) + "()";
  refuse_late(args.positional, name);
  unsupported(name + " of something that is not a constant");
}

}  // namespace torchtrace
