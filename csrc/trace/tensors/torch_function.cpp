#include "trace/tensors/torch_function.h"

#include <algorithm>

#include "python/introspection.h"
#include "python/native_function.h"
#include "python/package.h"
#include "torch/function_modes.h"
#include "trace/builtins/builtin.h"
#include "trace/tensors/tensors.h"

namespace torchtrace {
namespace {

Ref suspended_modes(Positional /*args*/) { return torchtrace::make_tuple(FunctionModesSuspended::taken()); }
Ref disabled_on_entry(Positional /*args*/) { return make_int(static_cast<int>(disabled_overrides())); }
Ref replace_modes(Positional modes) {
  set_function_modes(modes);
  return none();
}

PyTypeObject* disabler_of_everything() { return global_type<"torch._C", "DisableTorchFunction">(); }

Disabled disabled(Trace& trace) {
  Value* on_entry = trace.read_call(native_function<disabled_on_entry, 0>("disabled_overrides"), {});
  auto level = static_cast<Disabled>(index_from(trace, on_entry));
  for (const Value* disabler : trace.overrides.disablers) {
    level = std::max(
        level, disabler->type == disabler_of_everything() ? Disabled::Everything : Disabled::Subclasses);
  }
  return level;
}

bool has_active_mode(Trace& trace) {
  return !trace.overrides.modes.empty() && disabled(trace) != Disabled::Everything;
}

bool has_active_handler(Trace& trace, Value* value) {
  return overrides_torch_functions(trace, value) && disabled(trace) == Disabled::Nothing;
}

bool holds_handler(Trace& trace, Value* value) {
  descend(trace);
  if (as<Tensor>(value) != nullptr) return has_active_handler(trace, value);
  if (as<Tuple>(value) == nullptr && type_of(value) != &PyList_Type) return false;
  return std::ranges::any_of(Values(items_of(trace, value)),
                             [&](Value* item) { return holds_handler(trace, item); });
}

// What a handler is called with.
struct Dispatch {
  Values overloaded;  // one argument of each class, subclasses before their bases
  Args args;
};

// Each binding has its own idea of which function it is and which arguments count: `x + y` is Tensor.add. So
// the real call is made on dummies, with a handler that only takes note.
class Rehearsal {
 public:
  Rehearsal(Trace& trace, PyObject* callee, const Args& args) : trace_(trace), args_(args) {
    for (Value* value : args.positional) positional_.push_back(dummy(value));
    // A handler gets None for the keywords of f(x), but a dict for those of f(x, **{}).
    const Instruction& site = trace.frame->instruction();
    const bool has_keywords = !args.keywords.empty() || (site.op == Op::CallUnpacked && site.arg != 0);
    const Ref keywords = has_keywords ? steal_or_throw(PyDict_New()) : none();
    for (const auto& [name, value] : args.keywords) check(PyDict_SetItem(keywords, name, dummy(value)));
    // Which operand of an operator comes first depends on how their classes are related.
    const bool is_operator =
        PyCFunction_Check(callee) && PyCFunction_GET_SELF(callee) == global<"_operator">();
    if (is_operator && overriding_.size() > 1) unsupported("an operator on tensors of two subclasses");
    const Modes modes = current_modes();
    seen_ = call_python(package::handler_arguments(), callee, torchtrace::make_tuple(positional_), keywords,
                        make_bool(has_active_mode(trace)), make_bool(disabled(trace) == Disabled::Nothing));
    restore_modes(modes);
    if (seen_.get() == Py_None)
      graph_break(Reason::TensorOperation, "a call that bypasses __torch_function__");
  }

  Dispatch dispatch() {
    const auto seen = tuple_items(seen_);
    Dispatch found;
    Values types;
    for (PyObject* type : tuple_items(seen[1]))
      add_in_order(found.overloaded, first_of_type_.at(as_type(type)));
    for (Value* value : found.overloaded) types.push_back(trace_.class_of(value));
    Values args;
    for (PyObject* argument : tuple_items(seen[2])) args.push_back(original(argument, args.size()));
    found.args.positional = {trace_.known(seen[0]), trace_.tuple(std::move(types)),
                             trace_.tuple(std::move(args))};
    if (seen.size() > 3) found.args.positional.push_back(keywords(seen[3]));
    return found;
  }

 private:
  Ref dummy_tensor(Tensor* tensor) {
    const TensorMeta& meta = meta_of(trace_, tensor);
    Ref type = Ref::create(global<"torch", "Tensor">());
    if (overrides_torch_functions(trace_, tensor)) {
      const auto index = overriding_.try_emplace(tensor->type, overriding_.size()).first->second;
      type = call_python(package::overriding_class(), make_int(index));
    } else if (as_object(tensor->type) != type) {
      type = Ref::create(global<"torch.nn", "Parameter">());
    }
    first_of_type_.try_emplace(as_type(type), tensor);
    std::vector<Ref> sizes;
    std::ranges::transform(meta.sizes, std::back_inserter(sizes), make_int);
    return call_python(package::dummy_tensor(), type, make_list(sizes), make_str(dtype_name(meta)),
                       make_bool(meta.requires_grad));
  }

  Ref dummy(Value* value) {
    descend(trace_);
    value = resolve(value);
    if (Tensor* tensor = as<Tensor>(value)) return dummy_tensor(tensor);
    if (value->kind == Value::Kind::Constant) return value->real;
    if (value->type == &PySlice_Type) {
      const auto part = [&](PyObject* name) { return dummy(get_field(trace_, value, name)); };
      return steal_or_throw(PySlice_New(part("start"_py), part("stop"_py), part("step"_py)));
    }
    if (value->kind == Value::Kind::Tuple || value->type == &PyList_Type) {
      std::vector<Ref> items;
      for (Value* item : Values(items_of(trace_, value))) items.push_back(dummy(item));
      return value->type == &PyList_Type ? make_list(items) : torchtrace::make_tuple(items);
    }
    Ref plain = to_plain(trace_, value);
    if (!plain) graph_break(Reason::TensorOperation, "an argument of type " + type_name(value));
    return plain;
  }

  void add_in_order(Values& overloaded, Value* value) {
    const auto is_base = [&](Value* other) { return has_type(trace_, value, other->type); };
    overloaded.insert(std::ranges::find_if(overloaded, is_base), value);
  }

  // Equal numbers may be one object, so an argument that kept its place is looked for there first.
  Value* original(PyObject* argument, std::size_t position) const {
    if (position >= positional_.size() || positional_[position].get() != argument)
      position = std::ranges::find(positional_, argument, &Ref::get) - positional_.begin();
    if (position == positional_.size()) unsupported("a call whose handler gets other arguments");
    return args_.positional[position];
  }

  Value* keywords(PyObject* seen) {
    if (seen == Py_None) return trace_.none();
    if (PyDict_Size(seen) != std::ssize(args_.keywords))
      unsupported("a call whose handler gets other keywords");
    Dict* dict = make_dict(trace_);
    for (const auto& [name, value] : args_.keywords) dict_set(trace_, dict, trace_.known(name), value);
    return dict;
  }

  Trace& trace_;
  const Args& args_;
  std::vector<Ref> positional_;
  std::unordered_map<PyTypeObject*, long long> overriding_;  // numbers the real classes
  std::unordered_map<PyTypeObject*, Value*> first_of_type_;  // by the class of its dummy
  Ref seen_;
};

// Null for NotImplemented.
Value* try_handler(Trace& trace, Value* handler, const Args& args) {
  try {
    Value* result = call(trace, handler, args);
    return type_of(result) != Py_TYPE(Py_NotImplemented) ? result : nullptr;
  } catch (const TracedException&) {
    // Operators turn some exceptions into NotImplemented.
    unsupported("a __torch_function__ that raises");
  }
}

// A mode is off while its own handler runs.
Value* try_innermost_mode(Trace& trace, const Args& args) {
  Values& modes = trace.overrides.modes;
  const Values before = modes;
  modes.pop_back();
  Value* result = try_handler(trace, get_attr(trace, before.back(), "__torch_function__"_py), args);
  modes.push_back(before.back());
  return result;
}

Values& mode_stack(Trace& trace) {
  // The stack is only read on entry if its modes are active.
  if (disabled(trace) == Disabled::Everything) unsupported("the stack of modes while they are disabled");
  return trace.overrides.modes;
}

Value* trace_push_mode(const Invocation& call) {
  if (!is_none(call[0])) mode_stack(call.trace).push_back(resolve(call[0]));
  return call.trace.none();
}

Value* trace_pop_mode(const Invocation& call) {
  Values& modes = mode_stack(call.trace);
  if (modes.empty()) return nullptr;
  Value* innermost = modes.back();
  modes.pop_back();
  return innermost;
}

Value* trace_mode_at(const Invocation& call) {
  const Py_ssize_t index = index_from(call.trace, call[0]);
  const Values& modes = mode_stack(call.trace);
  return index >= 0 && index < std::ssize(modes) ? modes[index] : nullptr;
}

Value* trace_has_torch_function(const Invocation& call) {
  const Values values = call.datum != 0 ? collect(call.trace, call[0]) : call.args.positional;
  return call.trace.boolean(std::ranges::any_of(values, [&](Value* value) {
    return has_active_mode(call.trace) || has_active_handler(call.trace, value);
  }));
}

// It has no recipe, so a break inside its `with` block lands before it.
Value* trace_make_disabler(const Invocation& call) { return call.trace.make<Object>(as_type(call.callee)); }

Value* trace_enter_disabler(const Invocation& call) {
  if (resolve(call[0])->is_outside()) return nullptr;
  call.trace.overrides.disablers.push_back(call[0]);
  return call.trace.none();
}

Value* trace_exit_disabler(const Invocation& call) {
  Values& disablers = call.trace.overrides.disablers;
  if (disablers.empty() || disablers.back() != call[0]) return nullptr;
  disablers.pop_back();
  return call.trace.none();
}

// In the graph the result is a plain tensor, which `make` returns. It is given its class if it outlives the
// graph.
Value* with_class(Trace& trace, Value* tensor, Value* cls, const std::function<Value*()>& make) {
  PyTypeObject* type = as_class(cls);
  if (as<Tensor>(tensor) == nullptr || type == nullptr || trace.subgraph != nullptr ||
      type_attribute(trace, type, "__del__"_py) != nullptr ||
      call_python(package::is_only_a_class(), as_object(type)).get() != Py_True) {
    return nullptr;
  }
  trace.overrides.disablers.push_back(trace.make<Object>(disabler_of_everything()));
  Value* alias = make();
  trace.overrides.disablers.pop_back();
  if (std::exchange(alias->type, type) != type)
    alias->attributes().fields.emplace_back(find_in_mro(&PyBaseObject_Type, "__class__"_py), cls);
  return alias;
}

Value* trace_as_subclass(const Invocation& call) {
  return with_class(call.trace, call[0], call[1], [&] {
    return call_torch(call.trace, global<"torch", "ops.aten.alias.default">(), {{call[0]}});
  });
}

// (cls, tensor, requires_grad)
Value* trace_make_subclass(const Invocation& call) {
  return with_class(call.trace, call[1], call[0], [&] {
    Value* leaf = call_torch(call.trace, global<"torch._C", "TensorBase.detach">(), {{call[1]}});
    return call_torch(call.trace, global<"torch._C", "TensorBase.requires_grad_">(), {{leaf, call[2]}});
  });
}

// For the read of an attribute, a handler gets a function such as Tensor.shape.__get__.
Value* trace_call_getter(const Invocation& call) {
  PyObject* getter = call.trace.pin(resolve(call[0]));
  if (getter == nullptr || as<Tensor>(call[1]) == nullptr) return nullptr;
  const Ref descriptor = attribute(getter, "__self__");
  if (!Py_IS_TYPE(descriptor.get(), &PyGetSetDescr_Type) ||
      str_of(attribute(getter, "__name__")) != "__get__")
    return nullptr;
  return read_descriptor(call.trace, call[1], descriptor);
}

Value* trace_compare_getter(const Invocation& call) {
  if (type_of(call[0]) != type_of(call[1])) return not_implemented(call.trace);
  PyObject* left = call.trace.pin(resolve(call[0]));
  PyObject* right = call.trace.pin(resolve(call[1]));
  if (left == nullptr || right == nullptr) return nullptr;
  return call.trace.boolean(check(PyObject_RichCompareBool(left, right, call.datum)) != 0);
}

const BuiltinTable torch_function_table = {
    {"torch._C", "_has_torch_function", trace_has_torch_function, 1, 1, 1},
    {"torch._C", "_has_torch_function_unary _has_torch_function_variadic", trace_has_torch_function},
    {"torch._C", "_is_torch_function_enabled",
     [](const Invocation& call) { return call.trace.boolean(disabled(call.trace) == Disabled::Nothing); }, 0,
     0},
    {"torch._C", "_is_torch_function_all_disabled",
     [](const Invocation& call) { return call.trace.boolean(disabled(call.trace) == Disabled::Everything); },
     0, 0},
    {"torch._C", "_is_torch_function_mode_enabled",
     [](const Invocation& call) { return call.trace.boolean(has_active_mode(call.trace)); }, 0, 0},
    {"torch._C", "_len_torch_function_stack",
     [](const Invocation& call) { return call.trace.integer(std::ssize(mode_stack(call.trace))); }, 0, 0},
    {"torch._C", "_push_on_torch_function_stack", trace_push_mode, 1, 1},
    {"torch._C", "_pop_torch_function_stack", trace_pop_mode, 0, 0},
    {"torch._C", "_get_function_stack_at", trace_mode_at, 1, 1},
    {"torch._C", "DisableTorchFunction DisableTorchFunctionSubclass", trace_make_disabler, 0, 0},
    {"torch._C", "DisableTorchFunction.__enter__ DisableTorchFunctionSubclass.__enter__",
     trace_enter_disabler, 1, 1},
    {"torch._C", "DisableTorchFunction.__exit__ DisableTorchFunctionSubclass.__exit__", trace_exit_disabler,
     1},
    {"torch._C", "TensorBase.as_subclass", trace_as_subclass, 2, 2},
    {"torch._C", "TensorBase._make_subclass.__func__", trace_make_subclass, 3, 3},
    {"types", "MethodWrapperType.__call__", trace_call_getter, 2, 2},
    {"types", "MethodWrapperType.__eq__", trace_compare_getter, 2, 2, Py_EQ},
    {"types", "MethodWrapperType.__ne__", trace_compare_getter, 2, 2, Py_NE},
};

}  // namespace

void read_function_modes(Trace& trace) {
  if (FunctionModesSuspended::taken().empty()) return;
  trace.guards.modes.intercepted = true;
  Value* modes = trace.read_call(native_function<suspended_modes, 0>("function_modes"), {});
  for (Value* mode : items_of(trace, modes)) trace.overrides.modes.push_back(resolve(mode));
  trace.overrides.modes_on_entry = trace.overrides.modes;
}

void write_function_modes(Trace& trace) {
  const Overrides& overrides = trace.overrides;
  if (overrides.modes != overrides.modes_on_entry)
    trace.add_effect(native_function<replace_modes, 0>("set_function_modes"), overrides.modes);
  for (Value* disabler : overrides.disablers)
    trace.add_effect(find_in_mro(disabler->type, "__enter__"_py), {disabler});
}

bool is_overridden(Trace& trace, const Args& args) {
  const auto holds = [&](Value* value) { return holds_handler(trace, value); };
  return has_active_mode(trace) || std::ranges::any_of(args.positional, holds) ||
         std::ranges::any_of(args.keywords, holds, &std::pair<PyObject*, Value*>::second);
}

Value* call_handlers(Trace& trace, PyObject* callee, const Args& args) {
  const Dispatch dispatch = Rehearsal(trace, callee, args).dispatch();
  if (Value* result = has_active_mode(trace) ? try_innermost_mode(trace, dispatch.args) : nullptr)
    return result;
  for (Value* overloaded : dispatch.overloaded) {
    if (!has_active_handler(trace, overloaded)) break;
    Value* handler = get_attr(trace, overloaded, "__torch_function__"_py);
    if (const Method* method = as<Method>(handler); method != nullptr && method->self == overloaded)
      unsupported("a __torch_function__ that is not a class method");  // PyTorch warns of it
    if (Value* result = try_handler(trace, handler, dispatch.args)) return result;
  }
  unsupported("a call that no __torch_function__ implements");
}

Value* call_seen_by_modes(Trace& trace, Value* callee, const Args& args) {
  PyObject* callable = callee->real;
  const bool is_seen =
      callable == global<"torch._C", "_set_grad_enabled">() || callable == global<"torch", "device">() ||
      callable == global<"torch", "promote_types">() || callable == global<"torch", "can_cast">();
  return is_seen && has_active_mode(trace) ? call_handlers(trace, callable, args) : nullptr;
}

bool may_be_handled(Trace& trace, Tensor* tensor) {
  return !trace.overrides.modes.empty() || !trace.overrides.modes_on_entry.empty() ||
         overrides_torch_functions(trace, tensor);
}

}  // namespace torchtrace
