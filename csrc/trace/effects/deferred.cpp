#include "trace/effects/deferred.h"

#include <algorithm>

#include "python/native_function.h"
#include "python/package.h"
#include "trace/tensors/tensors.h"

namespace torchtrace {
namespace {

// The objects that a custom operator, log handler or warning hook can reach, each with the first call that it
// will get.
struct SharedWithListeners : std::unordered_map<PyObject*, Step> {};

Ref sample_of(Trace& trace, Value* value);

Ref samples_of(Trace& trace, const Values& values) {
  std::vector<Ref> samples;
  for (Value* value : values) samples.push_back(sample_of(trace, value));
  return torchtrace::make_tuple(samples);
}

// A real object that accepts the same formats as a frozen value.
Ref sample_of(Trace& trace, Value* value) {
  if (Tensor* tensor = as<Tensor>(value)) {
    const auto answer = [&](PyObject* name) { return trace.pin(tensor_attribute(trace, tensor, name)); };
    return call_python(package::sample_tensor(), answer("ndim"_py), answer("dtype"_py));
  }
  if (is_pending_text(value)) return make_str("");
  if (as<Late>(value) != nullptr) return call_python(package::sample_number(), as_object(value->type));
  if (as<Tuple>(value) != nullptr) return samples_of(trace, items_of(trace, value));
  if (as<List>(value) != nullptr)
    return steal_or_throw(PySequence_List(samples_of(trace, items_of(trace, value))));
  if (as<Dict>(value) == nullptr) return resolve(value)->real;
  Ref dict = steal_or_throw(PyDict_New());
  for (const auto [key, item] : entries_of(trace, as<Dict>(value)))
    check(PyDict_SetItem(dict, sample_of(trace, key), sample_of(trace, item)));
  return dict;
}

bool succeeds_on_samples(Trace& trace, PyObject* function, const Args& args) {
  const Ref keywords = steal_or_throw(PyDict_New());
  for (const auto& [name, value] : args.keywords)
    check(PyDict_SetItem(keywords, name, sample_of(trace, value)));
  const Ref text = Ref::steal(PyObject_Call(function, samples_of(trace, args.positional), keywords));
  if (!text) drop_error();
  return text && PyUnicode_CheckExact(text.get());
}

// Pending text is made before any effect is applied.
bool has_changed_print_options(Trace& trace) {
  return instance_dict(trace, trace.known(global<"torch._tensor_str", "PRINT_OPTS">()))->is_written;
}

}  // namespace

Value* frozen(Trace& trace, Value* value) {
  descend(trace);
  value = resolve(value);
  if (Tensor* tensor = as<Tensor>(value)) return snapshot(trace, tensor);
  if (value->kind == Value::Kind::Constant || value->kind == Value::Kind::Late || is_pending_text(value))
    return value;
  if (as_class(value) != nullptr || is_enum_member(value)) {
    const auto folds = [&](PyObject* show) { return try_fold(trace, show, {{value}}) != nullptr; };
    return folds(as_object(&PyUnicode_Type)) && folds(global<"builtins", "repr">()) &&
                   folds(global<"builtins", "format">())
               ? value
               : nullptr;
  }
  if (value->type == &PyDict_Type) {
    Dict* copy = make_dict(trace);
    for (const auto [key, item] : entries_of(trace, require<Dict>(value))) {
      Value* kept = as<Constant>(key) != nullptr ? frozen(trace, item) : nullptr;
      if (kept == nullptr) return nullptr;
      dict_set(trace, copy, key, kept);
    }
    return copy;
  }
  if (value->type != &PyList_Type && value->type != &PyTuple_Type &&
      value->type != global_type<"torch", "Size">())
    return nullptr;
  Values items = items_of(trace, value);
  for (Value*& item : items) {
    item = frozen(trace, item);
    if (item == nullptr) return nullptr;
  }
  if (value->type == &PyList_Type) return trace.list(std::move(items));
  return trace.tuple(std::move(items), value->type);
}

Value* pending_text(Trace& trace, PyObject* function, Args args) {
  for (Value*& value : args.positional) {
    value = frozen(trace, value);
    if (value == nullptr) return nullptr;
  }
  for (auto& keyword : args.keywords) {
    keyword.second = frozen(trace, keyword.second);
    if (keyword.second == nullptr) return nullptr;
  }
  if (has_changed_print_options(trace) || !succeeds_on_samples(trace, function, args)) return nullptr;
  return make_object<PendingText>(trace, &PyUnicode_Type, function, std::move(args));
}

bool can_warning_raise(Trace& trace) {
  Value* answer = trace.read_call(package::warning_can_raise(), {});
  return answer == nullptr || is_true(trace, answer);
}

void share_with_listeners(Trace& trace, const Ref& objects) {
  for (PyObject* object : tuple_items(trace.keep(steal_or_throw(PySequence_Tuple(objects)))))
    trace.notes<SharedWithListeners>().try_emplace(object, trace.current_step());
}

Step first_call_that_cannot_wait(const Trace& trace) {
  Step first = 0;
  const auto& all_shared = trace.notes<SharedWithListeners>();
  if (all_shared.empty()) return first;
  for (const auto& value : trace.values()) {
    if (value->kind == Value::Kind::Unread || !value->is_outside()) continue;
    const auto shared = all_shared.find(value->real);
    if (shared != all_shared.end() && (first == 0 || shared->second < first)) first = shared->second;
  }
  return first;
}

}  // namespace torchtrace
