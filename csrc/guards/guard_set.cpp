#include "guards/guard_set.h"

#include <algorithm>

#include "python/introspection.h"
#include "python/objects.h"

namespace torchtrace {
namespace {

// Builtins, descriptors and static classes keep nothing of the user's alive, and some are made on each
// access.
bool is_worth_a_weak_reference(PyObject* object) {
  if (PyType_Check(object)) return PyType_HasFeature(as_type(object), Py_TPFLAGS_HEAPTYPE) != 0;
  return PyFunction_Check(object) ||
         (PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_HEAPTYPE) != 0 &&
          has_instance_dict(Py_TYPE(object)) && PyType_SUPPORTS_WEAKREFS(Py_TYPE(object)) != 0);
}

// A reference is cleared before its object's memory can be another's.
bool is_dead(PyObject* reference) {
  return reinterpret_cast<PyWeakReference*>(reference)->wr_object == Py_None;
}

}  // namespace

bool Guard::accepts(PyObject* value, std::span<const Ref> earlier) const {
  if (value == nullptr || is_absent) return value == nullptr && is_absent;
  return (type == nullptr || Py_TYPE(value) == type) && (identity == nullptr || value == identity) &&
         (same_as == kNoSource || value == earlier[same_as].get()) &&
         (length < 0 || length_of(value) == length) && (!constant || is_same_constant(value, constant)) &&
         (!tensor || matches(value, *tensor));
}

SourceId GuardSet::add(Source source) {
  if (source.object != nullptr) watch(source.object);
  guards_.push_back({.source = std::move(source)});
  return size() - 1;
}

void GuardSet::watch(PyObject* object) {
  const auto [entry, is_new] = watched_.try_emplace(object);
  if (!is_new) return;
  if (is_worth_a_weak_reference(object)) {
    weak_references_.push_back(steal_or_throw(PyWeakref_NewRef(object, nullptr)));
  } else {
    entry->second = Ref::create(object);
  }
}

bool GuardSet::is_stale() const {
  return std::ranges::any_of(weak_references_, [](const Ref& reference) { return is_dead(reference); });
}

void GuardSet::list_references(std::vector<const Ref*>& into) const {
  for (const auto& [object, reference] : watched_) into.push_back(&reference);
  for (const Guard& guard : guards_) {
    if (guard.constant) into.push_back(&guard.constant);
  }
}

bool GuardSet::holds(std::span<PyObject* const> arguments, const Modes& current,
                     std::vector<Ref>& values) const {
  if (current != modes) return false;
  // Owned for the duration: a Call source can run the collector.
  std::vector<Ref> alive;
  alive.reserve(weak_references_.size());
  for (const Ref& reference : weak_references_) {
    if (!alive.emplace_back(weak_target(reference))) return false;
  }
  values.clear();
  values.reserve(guards_.size());
  for (const Guard& guard : guards_) {
    Ref value = fetch(guard.source, values, arguments);
    if (!guard.accepts(value, values)) return false;
    values.push_back(std::move(value));
  }
  return are_distinct(values);
}

bool GuardSet::are_distinct(std::span<const Ref> values) const {
  if (distinct.empty()) return true;
  std::vector<PyObject*> objects;
  objects.reserve(distinct.size());
  for (const SourceId id : distinct) objects.push_back(values[id]);
  std::ranges::sort(objects);
  return std::ranges::adjacent_find(objects) == objects.end() &&
         std::ranges::none_of(
             bystanders, [&](SourceId id) { return std::ranges::binary_search(objects, values[id].get()); });
}

}  // namespace torchtrace
