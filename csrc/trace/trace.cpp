#include "trace/trace.h"

#include <algorithm>
#include <unordered_set>

#include "guards/explain.h"
#include "python/introspection.h"
#include "python/native_function.h"
#include "torch/leaves.h"
#include "trace/tensors/sizes.h"

namespace torchtrace {
namespace {

// Their behaviour is their identity, and programs have few of them.
bool is_always_pinned(PyObject* object) {
  const PyTypeObject* type = Py_TYPE(object);
  return PyType_Check(object) || PyModule_Check(object) || PyCFunction_Check(object) ||
         type == &PyMethodDescr_Type || type == &PyWrapperDescr_Type || type == &PyClassMethodDescr_Type ||
         type == &PyMemberDescr_Type || type == &PyGetSetDescr_Type;
}

bool can_look_ahead_in(const PyTypeObject* iterator) {
  return iterator == &PyListIter_Type || iterator == &PyTupleIter_Type || iterator == &PyRangeIter_Type;
}

// The descriptor that a C method such as [].append was bound from, or null.
PyObject* descriptor_of_bound_builtin(PyObject* object) {
  if (Py_IS_TYPE(object, (global_type<"types", "MethodWrapperType">()))) return referents(object).front();
  PyObject* self = PyCFunction_Check(object) ? PyCFunction_GET_SELF(object) : nullptr;
  if (self == nullptr || PyModule_Check(self)) return nullptr;
  const PyMethodDef* definition = reinterpret_cast<PyCFunctionObject*>(object)->m_ml;
  PyObject* descriptor =
      find_in_mro(PyType_Check(self) ? as_type(self) : Py_TYPE(self), make_str(definition->ml_name));
  const bool is_it =
      descriptor != nullptr &&
      (Py_IS_TYPE(descriptor, &PyMethodDescr_Type) || Py_IS_TYPE(descriptor, &PyClassMethodDescr_Type)) &&
      reinterpret_cast<PyMethodDescrObject*>(descriptor)->d_method == definition;
  return is_it ? descriptor : nullptr;
}

Ref unbind(Positional args) {
  PyObject* descriptor = descriptor_of_bound_builtin(args[0]);
  return descriptor != nullptr ? Ref::create(descriptor) : none();
}

bool can_vary(const PyTypeObject* type) {
  return type == &PyLong_Type || type == &PyFloat_Type || type == &PyUnicode_Type;
}

}  // namespace

bool is_constant_type(PyTypeObject* type) {
  static const std::unordered_set<PyTypeObject*> types = {
      Py_TYPE(Py_None),
      Py_TYPE(Py_Ellipsis),
      Py_TYPE(Py_NotImplemented),
      &PyBool_Type,
      &PyLong_Type,
      &PyFloat_Type,
      &PyComplex_Type,
      &PyUnicode_Type,
      &PyBytes_Type,
      &PyRange_Type,
      &PyCode_Type,
      &Py_GenericAliasType,
      global_type<"types", "UnionType">(),
      global_type<"_collections_abc", "_CallableGenericAlias">(),
      global_type<"re", "Pattern">(),
      global_type<"re", "Match">(),
      global_type<"torch._C", "_SDPBackend">(),
      global_type<"torch", "dtype">(),
      global_type<"torch", "device">(),
      global_type<"torch", "layout">(),
      global_type<"torch", "memory_format">(),
      global_type<"torch", "finfo">(),
      global_type<"torch", "iinfo">()};
  return types.contains(type);
}

Value* resolve(Unread* unread) {
  return unread->resolved != nullptr ? unread->resolved : unread->trace->resolve(unread);
}

Trace::Trace(std::span<PyObject* const> arguments, const TraceSettings& settings)
    : settings(settings), budget(settings.limits), arguments_(arguments) {
  watch_current_device();
  guards.modes = current_modes();
  none_ = constant(Ref::create(Py_None));
  true_ = constant(make_bool(true));
  false_ = constant(make_bool(false));
  lasti_ = constant(make_int(0));
  initially_handled = read({.kind = Source::Kind::HandledException});
  handled_exceptions = {initially_handled};
}

Frame* Trace::make_frame(const Code& code) {
  const std::size_t slots = code.local_names.size() + code.object->co_stacksize;
  budget.count_bytes(sizeof(Frame) + 2 * kBytesAroundAValue + slots * sizeof(Value*));
  return &frames_.emplace_back(Frame{.code = &code});
}

void Trace::add_effect(Effect effect) {
  // Each is a call in the rewritten code, as a node is in the graph's.
  if (std::ssize(journal.effects) >= settings.limits.nodes)
    graph_break(Reason::Limit, "node_limit (" + std::to_string(settings.limits.nodes) + "), by side effects");
  journal.effects.push_back(std::move(effect));
}

Constant* Trace::constant(Ref object) {
  budget.count_bytes(footprint(object));
  auto* value = make<Constant>(Py_TYPE(object.get()));
  value->real = std::move(object);
  value->is_pinned = true;
  return value;
}

Tuple* Trace::tuple(Values items, PyTypeObject* type) {
  auto* value = make<Tuple>(type);
  budget.count_bytes(items.capacity() * sizeof(Value*));
  value->items = std::move(items);
  return value;
}

List* Trace::list(Values items) {
  auto* value = make<List>(&PyList_Type);
  budget.count_bytes(items.capacity() * sizeof(Value*));
  value->items = std::move(items);
  return value;
}

SourceId Trace::add_source(Source source, Ref example) {
  budget.count_bytes(2 * sizeof(Guard) +
                     (source.kind == Source::Kind::Call && example ? footprint(example) : 0));
  const auto is_drawn = [&](SourceId operand) { return drawn.contains(operand); };
  if (source.kind == Source::Kind::Call && std::ranges::any_of(source.operands, is_drawn))
    drawn.insert(guards.size());
  const auto is_tallied = [&](SourceId operand) { return tallies.sources.contains(operand); };
  if (source.kind == Source::Kind::Call && example && !PyBool_Check(example.get()) &&
      std::ranges::any_of(source.operands, is_tallied))
    tallies.sources.insert(guards.size());
  examples.push_back(std::move(example));
  return guards.add(std::move(source));
}

template <typename T>
T* Trace::make_outside(PyObject* object, SourceId source) {
  T* value = make<T>(Py_TYPE(object));
  value->real = Ref::create(object);
  value->source = source;
  value->is_pinned = guards[source].source.kind == Source::Kind::Known;
  return value;
}

Value* Trace::read(Source source) {
  const Ref example = fetch(source, examples, arguments_);
  const SourceId id = add_source(std::move(source), example);
  if (!example) {
    guards[id].is_absent = true;
    return nullptr;
  }
  auto* unread = make_outside<Unread>(example, id);
  unread->trace = this;
  return unread;
}

SourceId Trace::source_of(Value* value) {
  if (value->is_outside()) return value->source;
  const auto [entry, is_new] = known_sources_.try_emplace(value->real);
  if (is_new) entry->second = add_source({.kind = Source::Kind::Known, .object = value->real}, value->real);
  return entry->second;
}

Value* Trace::read_call(PyObject* function, const Values& args) {
  std::vector<SourceId> sources = {source_of(known(function))};
  for (Value* argument : args) sources.push_back(source_of(argument));
  const auto [entry, is_new] = calls_.try_emplace(sources);
  if (is_new) {
    entry->second = read(
        {.kind = Source::Kind::Call, .base = sources[0], .operands = {sources.begin() + 1, sources.end()}});
  }
  return entry->second;
}

Value* Trace::known(PyObject* object) {
  if (const auto found = known_.find(object); found != known_.end()) return found->second;
  Value* value = nullptr;
  if (is_constant_type(Py_TYPE(object))) {
    value = constant(Ref::create(object));
  } else if (const auto seen = by_identity_.find(object); seen != by_identity_.end()) {
    value = seen->second;
    pin(value);
  } else {
    value =
        classify(object, add_source({.kind = Source::Kind::Known, .object = object}, Ref::create(object)));
  }
  return known_[object] = value;
}

Value* Trace::resolve(Unread* unread) {
  PyObject* object = unread->real;
  const SourceId source = unread->source;
  if (is_always_pinned(object) && descriptor_of_bound_builtin(object) == nullptr) {
    pin(unread);
    return unread->resolved = known(object);
  }
  if (const auto seen = by_identity_.find(object); seen != by_identity_.end()) {
    guard_same(source, seen->second);
    return unread->resolved = seen->second;
  }
  guards.watch(as_object(unread->type));
  guards[source].type = unread->type;
  if (!is_constant_type(unread->type)) return unread->resolved = classify(object, source);

  auto* value = make_outside<Constant>(object, source);
  value->is_pinned = unread->is_pinned;
  value->is_variable = varies(unread);
  return unread->resolved = value;
}

bool Trace::varies(const Unread* constant) const {
  if (settings.numbers_vary == Variation::Never) return false;
  if (constant->is_variable) return true;
  if (!can_vary(constant->type)) return false;
  const bool is_argument = guards[constant->source].source.kind == Source::Kind::Argument;
  return (settings.numbers_vary == Variation::Always && is_argument) ||
         (!settings.varying.empty() && settings.varying.contains(source_name(guards, constant->source)));
}

void Trace::guard_same(SourceId source, const Value* first) {
  Guard& later = guards[std::max(source, first->source)];
  const SourceId earlier = std::min(source, first->source);
  if (first->is_pinned && first->kind != Value::Kind::Constant) {  // a constant is pinned by value
    guards[source].identity = first->real;
  } else if (later.same_as == kNoSource) {
    later.same_as = earlier;
  } else {  // a guard has room for one alias, so a further one takes a source of its own
    Value* same = read({.kind = Source::Kind::Call,
                        .base = source_of(known(global<"operator", "is_">())),
                        .operands = {source, first->source}});
    pin(same);
  }
}

Value* Trace::bound_method(PyObject* object, SourceId source) {
  auto* method = make_outside<Method>(object, source);
  const auto field = [&](PyObject* name) {
    return read({.kind = Source::Kind::Field, .base = source, .object = find_in_mro(method->type, name)});
  };
  method->self = field("__self__"_py);
  method->function = PyMethod_Check(object) ? field("__func__"_py)
                                            : read_call(native_function<unbind, 1>("unbind"), {method});
  return method;
}

Value* Trace::classify(PyObject* object, SourceId source) {
  const auto unloaded = [](auto* container) -> Value* {
    container->is_loaded = false;
    return container;
  };
  // Nothing can be written to these two, so it doesn't matter what else they are the same object as.
  if (PyTuple_Check(object)) return unloaded(make_outside<Tuple>(object, source));
  if (PyMethod_Check(object) || descriptor_of_bound_builtin(object) != nullptr)
    return bound_method(object, source);
  ++value_counts_[object];
  if (is_tensor_type(Py_TYPE(object))) {
    // A model and its optimizer reach a parameter by two paths, and its `.grad` must be one.
    auto* tensor = make_outside<Tensor>(object, source);
    return settings.captures_steps && is_trainable(object) ? by_identity_[object] = tensor : tensor;
  }
  if (const Source& path = guards[source].source;
      path.kind == Source::Kind::InstanceDict && is_tensor_type(Py_TYPE(examples[path.base].get()))) {
    return unloaded(make_outside<Dict>(object, source));
  }

  Value* value = nullptr;
  if (PyDict_Check(object)) {
    value = unloaded(make_outside<Dict>(object, source));
  } else if (PyList_Check(object) || Py_IS_TYPE(object, (global_type<"collections", "deque">()))) {
    value = unloaded(make_outside<List>(object, source));
  } else if (PyAnySet_Check(object)) {
    value = make_outside<Set>(object, source);
  } else if (can_look_ahead_in(Py_TYPE(object))) {
    auto* iterator = make_outside<Iterator>(object, source);
    iterator->over = Iterator::Over::Outside;
    value = iterator;
  } else {
    value = make_outside<Object>(object, source);
  }
  return by_identity_[object] = value;
}

PyObject* Trace::pin(Value* value) {
  if (value->kind == Value::Kind::Unread && is_constant_type(value->type)) value = torchtrace::resolve(value);
  if (value->is_pinned) return value->real;
  if (!value->is_outside()) return nullptr;
  if (drawn.contains(value->source)) graph_break(Reason::RandomNumber);
  tallies.has_failed |= tallies.sources.contains(value->source);
  value->is_pinned = true;
  if (value->kind == Value::Kind::Constant) {
    note_cause(*this, value->source);
    guards[value->source].constant = value->real;
    value->identity_matters |= is_nan(value->real);  // a container finds one by identity alone
  } else {
    guards.watch(value->real);
    guards[value->source].identity = value->real;
  }
  return value->real;
}

Py_ssize_t Trace::guard_length(Value* container) {
  return guards[container->source].length = length_of(container->real);
}

void Trace::mark_written(Value* value) {
  if (value_counts_[value->real] > 1)
    graph_break(Reason::TensorOperation, "changing a tensor that has two names");
  by_identity_[value->real] = value;
  value->is_written = true;
}

void Trace::guard_aliasing() {
  Values objects;
  std::unordered_set<const PyTypeObject*> written_types;
  for (const auto& value : values_) {
    const bool is_constant = value->kind == Value::Kind::Constant;
    const bool is_immutable =
        is_constant || value->kind == Value::Kind::Tuple || value->kind == Value::Kind::Method;
    const bool is_told_apart =
        value->identity_matters && (!is_constant || has_compared_ids_of_constants || is_nan(value->real));
    if (value->is_outside() && value->kind != Value::Kind::Unread && (!is_immutable || is_told_apart))
      objects.push_back(value.get());
    if (is_constant && is_told_apart && !drawn.contains(value->source))
      pin(value.get());  // it may be the very object that a literal is
    if (value->is_written) written_types.insert(value->type);
  }
  std::unordered_map<PyObject*, const Value*> chosen;
  const auto is_chosen = [](const Value* value) { return value->is_written || value->identity_matters; };
  std::ranges::stable_partition(objects, is_chosen);
  for (const Value* value : objects) {
    if (!is_chosen(value) && !written_types.contains(value->type)) continue;
    if (const auto first = chosen.find(value->real); first != chosen.end()) {
      if (first->second->source != value->source) guard_same(value->source, first->second);
    } else if (is_chosen(value)) {
      chosen[value->real] = value;
      guards.distinct.push_back(value->source);
    } else {
      guards.bystanders.push_back(value->source);
    }
  }
}

}  // namespace torchtrace
