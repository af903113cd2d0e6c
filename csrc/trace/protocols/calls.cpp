// Calls: what each kind of callable does, and the binding of arguments for inlined functions.
#include <algorithm>
#include <ranges>
#include <stdexcept>

#include "python/introspection.h"
#include "python/package.h"
#include "python/parameters.h"
#include "trace/builtins/builtin.h"
#include "trace/builtins/numpy.h"
#include "trace/builtins/random.h"
#include "trace/effects/deferred.h"
#include "trace/interpreter.h"
#include "trace/protocols/names.h"
#include "trace/rules.h"
#include "trace/tensors/gradients.h"
#include "trace/tensors/late.h"
#include "trace/tensors/tensors.h"
#include "trace/tensors/torch_function.h"

namespace torchtrace {
namespace {

bool is_method_descriptor(PyObject* object) {
  return Py_IS_TYPE(object, &PyMethodDescr_Type) || Py_IS_TYPE(object, &PyWrapperDescr_Type) ||
         Py_IS_TYPE(object, &PyClassMethodDescr_Type);
}

std::string name_of(PyObject* callable) { return str_of(call_python(package::name_of(), callable)); }

Value* default_for(Trace& trace, Value* function, const Code& code, int parameter) {
  const int positional_count = code.object->co_argcount;
  if (parameter >= positional_count) {
    Dict* defaults = as<Dict>(get_field(trace, function, "__kwdefaults__"_py));
    return defaults != nullptr ? dict_get(trace, defaults, trace.known(code.local_names[parameter]))
                               : nullptr;
  }
  Tuple* defaults = as<Tuple>(get_field(trace, function, "__defaults__"_py));
  const auto from_end = static_cast<std::size_t>(positional_count - parameter);
  if (defaults == nullptr || from_end > items_of(trace, defaults).size()) return nullptr;
  return defaults->items[defaults->items.size() - from_end];
}

// CPython words the error itself, for a twin of the function that is given as many Nones.
[[noreturn]] void raise_mismatch(Trace& trace, const Frame& frame, Value* function, const Args& args) {
  const auto nones = [](std::size_t count) { return torchtrace::make_tuple(std::vector(count, none())); };
  const auto nones_named = [](const auto& keywords) {
    Ref dict = steal_or_throw(PyDict_New());
    for (const auto& keyword : keywords) check(PyDict_SetItem(dict, keyword.first, Py_None));
    return dict;
  };
  if (frame.owner == Owner::StandIn) unsupported("these arguments of a built-in function");
  const Ref twin = steal_or_throw(
      PyFunction_NewWithQualName(as_object(frame.code->object), frame.globals,
                                 name_from(trace, get_field(trace, function, "__qualname__"_py))));
  if (Tuple* defaults = as<Tuple>(get_field(trace, function, "__defaults__"_py)))
    check(PyFunction_SetDefaults(twin, nones(items_of(trace, defaults).size())));
  if (Dict* defaults = as<Dict>(get_field(trace, function, "__kwdefaults__"_py)))
    check(PyFunction_SetKwDefaults(twin, nones_named(keywords_from(trace, defaults))));
  if (Ref::steal(PyObject_Call(twin, nones(args.positional.size()), nones_named(args.keywords))))
    throw std::logic_error("CPython binds arguments that the tracer could not");
  raise(trace, PythonError());
}

void bind_arguments(Trace& trace, Frame& frame, Value* function, const Args& args) {
  const Code& code = *frame.code;
  const int given = static_cast<int>(args.positional.size());
  std::vector<PyObject*> names;
  names.reserve(args.keywords.size());
  for (const auto& keyword : args.keywords) names.push_back(keyword.first);
  const auto match = match_parameters(code.object, code.local_names, given, names);
  if (!match) raise_mismatch(trace, frame, function, args);

  int parameter = 0;
  for (const int argument : match->named) {
    Value*& local = frame.locals[parameter];
    if (argument == ParameterMatch::kNotGiven) {
      local = default_for(trace, function, code, parameter);
      if (local == nullptr) raise_mismatch(trace, frame, function, args);
    } else {
      local = argument < given ? args.positional[argument] : args.keywords[argument - given].second;
    }
    ++parameter;
  }
  if (code.has_flag(CO_VARARGS)) {
    const auto first_extra = args.positional.begin() + std::min(given, code.object->co_argcount);
    frame.locals[parameter++] = trace.tuple({first_extra, args.positional.end()});
  }
  if (code.has_flag(CO_VARKEYWORDS)) {
    Dict* extras = make_dict(trace);
    for (const int argument : match->extra_keywords) {
      dict_set(trace, extras, trace.known(args.keywords[argument - given].first),
               args.keywords[argument - given].second);
    }
    frame.locals[parameter] = extras;
  }
}

// An optimized module's inputs arrive as *args and **kwargs. Its forward has better names for them.
void name_inputs(Trace& trace, const Frame& frame) {
  for (const Frame* caller = frame.caller; caller != nullptr; caller = caller->caller) {
    if (caller->owner != Owner::Plumbing) return;
  }
  for (int index = 0; index < frame.code->parameter_count(); ++index) {
    name_local(trace, frame.locals[index], frame.code->local_names[index]);
  }
}

Value* inline_call(Trace& trace, Value* function, const Args& args, bool is_direct) {
  Frame& frame = *frame_for(trace, function);
  if (frame.code->has_flag(CO_COROUTINE | CO_ASYNC_GENERATOR | CO_ITERABLE_COROUTINE))
    unsupported("an async function");
  bind_arguments(trace, frame, function, args);
  const bool is_generator = frame.code->has_flag(CO_GENERATOR);
  enter(trace, frame, is_direct && !is_generator);
  name_inputs(trace, frame);
  Value* result = run(trace).value;
  if (!is_generator) {
    frame.locals = Values();
    frame.stack = Values();
    return result;
  }
  // What a stand-in makes must not pass for a generator.
  auto* generator = trace.make<Generator>(frame.owner == Owner::StandIn ? &PyCallIter_Type : &PyGen_Type);
  generator->frame = &frame;
  generator->handled_exception = trace.none();
  return generator;
}

// A constant's operators know nothing of other kinds of object.
bool is_foreign_to_constants(Value* operand) {
  PyTypeObject* type = type_of(operand);
  const auto extends = [&](PyTypeObject& base) { return PyType_IsSubtype(type, &base) != 0; };
  return !extends(PyLong_Type) && !extends(PyFloat_Type) && !extends(PyComplex_Type) &&
         !extends(PyUnicode_Type) &&
         (type->tp_as_buffer == nullptr || type->tp_as_buffer->bf_getbuffer == nullptr);
}

// "ab" * n, where n has only an __index__.
bool is_repetition(Trace& trace, PyObject* descriptor, Value* operand) {
  PyObject* name = PyDescr_NAME(descriptor);
  return (name == "__mul__"_py || name == "__rmul__"_py) &&
         PyDescr_TYPE(descriptor)->tp_as_sequence != nullptr &&
         type_attribute(trace, type_of(operand), "__index__"_py) != nullptr;
}

// A method of str, of whose arguments some are not constants.
Value* call_text_method(Trace& trace, PyObject* descriptor, const Args& args) {
  PyObject* name = PyDescr_NAME(descriptor);
  const bool is_template =
      (name == "format"_py || name == "__mod__"_py) && as<Constant>(args.positional[0]) != nullptr;
  if (is_template) trace.pin(args.positional[0]);
  if (is_template || name == "__add__"_py || name == "join"_py) {
    if (Value* text = pending_text(trace, descriptor, args)) return text;
  }
  if (std::ranges::any_of(args.positional, is_pending_text))
    graph_break(Reason::TensorData, "text that shows a tensor is looked into");
  if (!is_template) return nullptr;
  return call(trace, trace.known(name == "format"_py ? package::format_fields() : package::interpolate()),
              args);
}

// As in "{0.rate}".format(config). A real call would read them without guards.
bool reads_attributes(Trace& trace, PyObject* descriptor, const Args& args) {
  PyObject* name = PyDescr_NAME(descriptor);
  if ((name != "format"_py && name != "format_map"_py) || args.positional.empty() ||
      type_of(args.positional[0]) != &PyUnicode_Type || as<Constant>(args.positional[0]) == nullptr)
    return false;
  const auto is_constant = [](Value* value) { return as<Constant>(value) != nullptr; };
  if (std::ranges::all_of(args.positional, is_constant) &&
      std::ranges::all_of(args.keywords | std::views::values, is_constant))
    return false;
  return call_python(package::names_attributes(), trace.pin(args.positional[0])).get() == Py_True;
}

Value* call_method_of_constant(Trace& trace, PyObject* descriptor, Args args) {
  PyObject* name = PyDescr_NAME(descriptor);
  if (Py_IS_TYPE(descriptor, &PyClassMethodDescr_Type)) return try_fold(trace, descriptor, args);
  if (name == "__call__"_py) return nullptr;  // a subscripted class, whose constructor is not ours to run
  if (reads_attributes(trace, descriptor, args))
    return name == "format"_py ? call(trace, trace.known(package::format_fields()), args) : nullptr;
  if (name == "join"_py && args.positional.size() == 2)
    args.positional[1] = trace.tuple(collect(trace, args.positional[1]));
  if (Value* result = try_fold(trace, descriptor, args)) return result;
  if (PyDescr_TYPE(descriptor) == &PyUnicode_Type && !args.positional.empty()) {
    if (Value* text = call_text_method(trace, descriptor, args)) return text;
  }
  const bool is_operator = Py_IS_TYPE(descriptor, &PyWrapperDescr_Type) && args.positional.size() == 2 &&
                           name != "__contains__"_py && name != "__getitem__"_py &&
                           name != "__getattribute__"_py &&
                           (name != "__mod__"_py || PyDescr_TYPE(descriptor)->tp_as_sequence == nullptr) &&
                           !is_repetition(trace, descriptor, args.positional[1]);
  if (!is_operator || as<Constant>(args.positional[0]) == nullptr) return nullptr;
  return as<Tensor>(args.positional[1]) != nullptr || is_foreign_to_constants(args.positional[1])
             ? not_implemented(trace)
             : nullptr;
}

Value* call_c_function(Trace& trace, PyObject* function, const Args& args) {
  if (is_method_descriptor(function) && is_constant_type(PyDescr_TYPE(function))) {
    if (Value* result = call_method_of_constant(trace, function, args)) return result;
  }
  PyObject* self = PyCFunction_Check(function) ? PyCFunction_GET_SELF(function) : nullptr;
  const bool is_constructor =
      self != nullptr && PyType_Check(self) && find_in_mro(as_type(self), "__new__"_py) == function;
  if (is_constructor && !args.positional.empty() && as_class(args.positional[0]) != nullptr) {
    return allocate(trace, as_type(self), as_class(args.positional[0]), args.without_first());
  }
  const bool is_call_of_object = Py_IS_TYPE(function, &PyWrapperDescr_Type) &&
                                 PyDescr_NAME(function) == "__call__"_py &&
                                 resolve(args.positional[0])->is_outside();
  const std::string name = name_of(is_call_of_object ? resolve(args.positional[0])->real.get() : function);
  if (is_method_descriptor(function) && is_constant_type(PyDescr_TYPE(function)))
    refuse_late(args.positional, name);
  graph_break(Reason::UnknownCall, name);
}

// The graph calls a method by its name, which would find the tensor's own attribute.
void refuse_shadowed_method(Trace& trace, PyObject* callable, const Args& args) {
  if (args.positional.empty() || as<Tensor>(args.positional[0]) == nullptr) return;
  PyObject* name = nullptr;
  if (Py_IS_TYPE(callable, &PyMethodDescr_Type)) name = PyDescr_NAME(callable);
  if (PyFunction_Check(callable)) name = reinterpret_cast<PyFunctionObject*>(callable)->func_name;
  if (name == nullptr || find_in_mro(type_of(args.positional[0]), name) != callable ||
      str_of(name).starts_with("__"))
    return;
  if (dict_get(trace, instance_dict(trace, args.positional[0]), trace.known(name)) != nullptr)
    graph_break(Reason::TensorOperation, name_of(callable) + " of a tensor that has its own " + str_of(name));
}

// Such a function is inlined if it can be, which needs no trust. Null then.
Value* assume_constant(Trace& trace, Value* function, const Args& args) {
  const Code* code = &decode(PyFunction_GET_CODE(function->real.get()));
  trace.marked_constant.insert(code);
  if (!trace.settings.assumed_constant.contains(code)) return nullptr;
  const auto real_of = [&](Value* value) {
    Ref real = to_plain(trace, value);
    if (!real && as<Object>(value) != nullptr) real = Ref::create(trace.pin(resolve(value)));
    if (!real) unsupported("a " + type_name(value) + " for a function under assume_constant_result");
    return real;
  };
  std::vector<Ref> positional;
  std::ranges::transform(args.positional, std::back_inserter(positional), real_of);
  const Ref keywords = steal_or_throw(PyDict_New());
  for (const auto& [name, value] : args.keywords) check(PyDict_SetItem(keywords, name, real_of(value)));
  Ref result = Ref::steal(PyObject_Call(trace.pin(function), torchtrace::make_tuple(positional), keywords));
  if (!result) raise(trace, PythonError());
  // The guards hold a tuple strongly.
  return items_of(trace, trace.known(make_tuple({std::move(result)})))[0];
}

bool lacks_symbols(Trace& trace, const Values& values) {
  return !values.empty() && std::ranges::all_of(values, [&](Value* value) {
    return as<Tensor>(value) != nullptr || type_of(value) == &PyLong_Type ||
           (as<Tuple>(value) != nullptr && lacks_symbols(trace, items_of(trace, value)));
  });
}

Value* call_by_role(Trace& trace, Value* callee, const Args& args) {
  PyObject* callable = callee->real;
  switch (const Role role = role_of(trace, callable)) {
    case Role::Ordinary: return nullptr;
    case Role::Operation:
    case Role::Question:
      if (!has_stock_callees(trace, trace.pin(callee))) return nullptr;
      refuse_shadowed_method(trace, callable, args);
      return call_torch(trace, callable, args, role == Role::Question);
    case Role::Reading: {
      Value* setting = trace_reading({trace, trace.pin(callee), args, 0, false});
      const bool is_version =
          setting != nullptr && PyFunction_Check(callable) && setting->type == &PyTuple_Type;
      return is_version || (setting != nullptr && is_constant_type(setting->type)) ? setting : nullptr;
    }
    case Role::ReadsData:
      if (Value* number =
              read_data(trace, name_from(trace, trace.constant(attribute(callable, "__name__"))), args))
        return number;
      graph_break(Reason::TensorData, name_of(callable));
    case Role::KeptOut: graph_break(Reason::KeptOut, name_of(callable));
    case Role::Lookup: return trace_reading({trace, trace.pin(callee), args, 0, false});
    case Role::NumPy:
      if (Value* result = call_numpy(trace, trace.pin(callee), args)) return result;
      graph_break(Reason::UnknownCall, name_of(callable) + " with these arguments");
    case Role::NumPyDraw: return draw_number(trace, trace.pin(callee), args);
    case Role::AssumedConstant: return assume_constant(trace, callee, args);
    case Role::Disabled: graph_break(Reason::Disabled, name_of(callable));
    case Role::Compiled: return call(trace, get_attr(trace, callee, "_torchdynamo_orig_callable"_py), args);
    case Role::Ignored: return trace.none();
    case Role::SymbolQuestion: return lacks_symbols(trace, args.positional) ? trace.known(Py_False) : nullptr;
    case Role::Break:
      if (passes_break_of_optimizer(trace)) return trace.none();
      graph_break(Reason::Requested);
  }
  return nullptr;
}

}  // namespace

Frame* frame_for(Trace& trace, Value* function) {
  Frame* frame = trace.make_frame(decode(trace.pin(get_field(trace, function, "__code__"_py))));
  frame->globals = trace.pin(resolve(get_field(trace, function, "__globals__"_py)));
  frame->owner = owner_of(*frame->code);
  frame->locals.resize(frame->code->local_names.size());
  if (frame->code->free_count > 0) {
    const Values& cells = items_of(trace, get_field(trace, function, "__closure__"_py));
    std::ranges::copy(cells, frame->locals.end() - frame->code->free_count);
  }
  return frame;
}

Value* call(Trace& trace, Value* callee, const Args& args, bool is_direct) {
  descend(trace);
  callee = resolve(callee);
  if (const Method* method = as<Method>(callee))
    return call(trace, method->function, args.with_first(method->self), is_direct);
  if (callee->is_outside()) {
    if (Value* result = call_seen_by_modes(trace, callee, args)) return result;
    if (Value* result = call_builtin(trace, callee, args, is_direct)) return result;
    if (Value* result = call_by_role(trace, callee, args)) return result;
    if (PyCFunction_Check(callee->real.get()) || is_method_descriptor(callee->real)) {
      return call_c_function(trace, callee->real, args);
    }
  }
  if (callee->type == &PyFunction_Type) return inline_call(trace, callee, args, is_direct);
  Value* method = type_attribute(trace, callee->type, "__call__"_py);
  if (method == nullptr) raise(trace, PyExc_TypeError, "'" + type_name(callee) + "' object is not callable");
  return call(trace, bind(trace, method, callee, callee->type), args, is_direct);
}

Value* call_special(Trace& trace, Value* self, PyObject* name, const Values& args) {
  Value* method = type_attribute(trace, type_of(self), name);
  if (method == nullptr) return nullptr;
  if (PyType_HasFeature(type_of(method), Py_TPFLAGS_METHOD_DESCRIPTOR) != 0)
    return call(trace, method, Args{args}.with_first(self));
  return call(trace, bind(trace, method, self, type_of(self)), {args});
}

std::vector<std::pair<PyObject*, Value*>> keywords_from(Trace& trace, Dict* dict) {
  std::vector<std::pair<PyObject*, Value*>> keywords;
  for (const auto [key, value] : entries_of(trace, dict)) keywords.emplace_back(name_from(trace, key), value);
  return keywords;
}

Value* call_stand_in(Trace& trace, const char* name, Values args) {
  return call(trace, trace.known(attribute(package::protocol_stand_ins(), name)), {std::move(args)});
}

}  // namespace torchtrace
