#include "guards/checker.h"

#include <algorithm>

#include "python/introspection.h"
#include "python/objects.h"
#include "python/versions.h"

namespace torchtrace {
namespace {

using Kind = Source::Kind;

// Something that has changed this often is expected to change again.
constexpr int kRestless = 2;

// One fact about a remembered object. Nothing owns the object: it is safe to look at because the comparisons
// before this one have shown that it can still be reached, and none of them can run Python code.
struct Comparison {
  enum class Test : std::uint8_t {
    Argument,
    DictVersion,
    TypeVersion,
    Type,
    Length,
    Constant,
    Tensor,
    InstanceDict,
    Fetch
  };
  Test test;
  PyObject* object;
  std::uint64_t number = 0;
  const void* expected = nullptr;
  const Source* source = nullptr;
};

// Whether the pointer is still what the source gives, and is kept alive by its base.
bool is_fetched(const Source& source, PyObject* base, const void* expected) {
  switch (source.kind) {
    case Kind::DictItem: return PyDict_GetItem(base, source.object) == expected;
    case Kind::TypeAttribute: return find_in_mro(as_type(base), source.object) == expected;
    case Kind::SequenceItem:
      return source.index < Py_SIZE(base) && PySequence_Fast_GET_ITEM(base, source.index) == expected;
    default: {
      const Ref value =
          Ref::steal(Py_TYPE(source.object)->tp_descr_get(source.object, base, as_object(Py_TYPE(base))));
      if (!value) PyErr_Clear();
      return value.get() == expected && Py_REFCNT(value.get()) > 1;
    }
  }
}

bool is_instance_dict(PyObject* object, const void* expected) {
  PyObject* dict = PyObject_GenericGetDict(object, nullptr);
  dict != nullptr ? Py_DecRef(dict) : PyErr_Clear();
  return dict == expected;
}

bool holds(const Comparison& comparison, std::span<PyObject* const> arguments) {
  using Test = Comparison::Test;
  PyObject* object = comparison.object;
  switch (comparison.test) {
    case Test::Argument: return arguments[comparison.number] == object;
    case Test::DictVersion: return version_of_dict(object) == comparison.number;
    case Test::TypeVersion: return version_of_type(object) == comparison.number;
    case Test::Type: return Py_TYPE(object) == comparison.expected;
    case Test::Length:
      return std::cmp_equal(PyDict_Check(object) ? PyDict_GET_SIZE(object) : length_of(object),
                            comparison.number);
    case Test::Constant: return is_same_constant(object, *static_cast<const Ref*>(comparison.expected));
    case Test::Tensor: return matches(object, *static_cast<const TensorPattern*>(comparison.expected));
    case Test::InstanceDict: return is_instance_dict(object, comparison.expected);
    case Test::Fetch: return is_fetched(*comparison.source, object, comparison.expected);
  }
  return false;
}

std::uint64_t version_of(PyObject* object) {
  if (object != nullptr && PyDict_Check(object)) return version_of_dict(object);
  return object != nullptr && PyType_Check(object) ? version_of_type(object) : 0;
}

}  // namespace

struct Checker::Witness {
  std::vector<Comparison> comparisons;
  std::vector<std::pair<SourceId, PyObject*>> remembered;  // those that live guards or the caller need
  std::vector<SourceId> live;
  bool checks_distinctness = false;
};

// Makes a witness from the values of a check that succeeded.
class Checker::Learner {
 public:
  Learner(Checker& checker, std::span<const Ref> values)
      : checker_(checker),
        guards_(*checker.guards_),
        values_(values),
        standings_(values.size()),
        is_versioned_(values.size()) {}

  // Null if another thread has changed something since it was checked.
  std::shared_ptr<const Witness> learn() && {
    note_changes();
    find_needed_tuples();
    for (SourceId id = 0; id < guards_.size(); ++id) {
      standings_[id] = standing_of(id);
      if (standings_[id] == Standing::Implied && !is_current(id)) return nullptr;
      standings_[id] == Standing::Live ? witness_.live.push_back(id) : add_comparisons(id);
    }
    remember_what_is_needed();
    return std::make_shared<Witness>(std::move(witness_));
  }

 private:
  using Test = Comparison::Test;

  enum class Standing : std::uint8_t {
    Live,     // fetched and checked as usual
    Fetched,  // fetched, and compared with the remembered address, which another object may have by now
    Implied,  // certain to be the remembered object
  };

  void note_changes() {
    const bool is_first = checker_.history_.empty();
    checker_.history_.resize(values_.size());
    for (std::size_t id = 0; id < values_.size(); ++id) {
      History& history = checker_.history_[id];
      const std::uint64_t version = version_of(values_[id]);
      if (!is_first && history.object != values_[id].get() && history.object_changes < kRestless)
        ++history.object_changes;
      if (!is_first && history.version != version && history.version_changes < kRestless)
        ++history.version_changes;
      history.object = values_[id];
      history.version = version;
    }
  }

  // A tuple of a dict's keys is made anew by each fetch, so it can be skipped only if nothing needs it
  // itself.
  void find_needed_tuples() {
    is_needed_.resize(values_.size());
    for (const SourceId id : checker_.wanted_) is_needed_[id] = true;
    for (SourceId id = 0; id < guards_.size(); ++id) {
      for (const SourceId operand : guards_[id].source.operands) is_needed_[operand] = true;
    }
  }

  // Whether a version vouches for what is read from the source. Adds that comparison on first use.
  bool vouches(SourceId id) {
    const History& history = checker_.history_[id];
    if (history.version == 0 || history.version_changes >= kRestless) return false;
    if (!is_versioned_[id])
      add(PyDict_Check(values_[id].get()) ? Test::DictVersion : Test::TypeVersion, id, history.version);
    return is_versioned_[id] = true;
  }

  Standing standing_of(SourceId id) {
    const Guard& guard = guards_[id];
    const Source& source = guard.source;
    const auto is_live = [&](SourceId other) {
      return other != kNoSource && standings_[other] == Standing::Live;
    };
    if (source.kind == Kind::Known && !is_live(guard.same_as)) return Standing::Implied;
    if (is_live(source.base) || is_live(guard.same_as)) return Standing::Live;
    if (source.kind == Kind::SequenceItem && standings_[source.base] == Standing::Implied &&
        PyTuple_Check(values_[source.base].get())) {
      return Standing::Implied;
    }
    const Standing fetched =
        checker_.history_[id].object_changes < kRestless ? Standing::Fetched : Standing::Live;
    switch (source.kind) {
      case Kind::Argument:
      case Kind::SequenceItem: return fetched;
      case Kind::InstanceDict: return PyType_Check(values_[source.base].get()) ? Standing::Implied : fetched;
      case Kind::TypeAttribute: return vouches(source.base) ? Standing::Implied : fetched;
      case Kind::DictItem:
        if (!is_plain_key(source)) return Standing::Live;
        return vouches(source.base) ? Standing::Implied : fetched;
      case Kind::Field:
        if (PyDescr_NAME(source.object) == "__mro__"_py && PyType_Check(values_[source.base].get()) &&
            vouches(source.base))
          return Standing::Implied;
        return values_[id] && Py_REFCNT(values_[id].get()) > 1 &&
                       !is_tensor_type(Py_TYPE(values_[source.base].get()))
                   ? fetched
                   : Standing::Live;
      case Kind::Elements:
        return has_plain_keys(id) && vouches(source.base) ? Standing::Implied : Standing::Live;
      default: return Standing::Live;
    }
  }

  // The versions are read now, so they only vouch for values that are still in place.
  bool is_current(SourceId id) const {
    const Source& source = guards_[id].source;
    if (source.kind == Kind::Elements) {
      PyObject* dict = values_[source.base];
      PyObject* key = nullptr;
      Py_ssize_t at = 0;
      const auto is_next = [&](PyObject* seen) {
        return PyDict_Next(dict, &at, &key, nullptr) != 0 && key == seen;
      };
      return std::ranges::all_of(tuple_items(values_[id]), is_next) &&
             PyDict_GET_SIZE(dict) == Py_SIZE(values_[id].get());
    }
    return source.kind == Kind::Known || source.kind == Kind::InstanceDict ||
           is_fetched(source, values_[source.base], values_[id].get());
  }

  static bool is_plain_key(const Source& item) {
    return item.object != nullptr && (PyUnicode_CheckExact(item.object) || PyLong_CheckExact(item.object));
  }

  // An OrderedDict can be reordered without a new version. Strings are compared by value, never by identity.
  bool has_plain_keys(SourceId elements) const {
    return !is_needed_[elements] && PyDict_CheckExact(values_[guards_[elements].source.base].get()) &&
           std::ranges::all_of(tuple_items(values_[elements]),
                               [](PyObject* key) { return PyUnicode_CheckExact(key); });
  }

  void add(Test test, SourceId id, std::uint64_t number, const void* expected = nullptr,
           const Source* source = nullptr) {
    witness_.comparisons.push_back({test, values_[id], number, expected, source});
  }

  void add_comparisons(SourceId id) {
    const Guard& guard = guards_[id];
    const Source& source = guard.source;
    PyObject* value = values_[id];
    const bool is_fetched = standings_[id] == Standing::Fetched;
    if (is_fetched && source.kind == Kind::Argument) {
      add(Test::Argument, id, source.index);
    } else if (is_fetched) {
      add(source.kind == Kind::InstanceDict ? Test::InstanceDict : Test::Fetch, source.base, 0, value,
          &source);
    }
    if (value == nullptr || source.kind == Kind::Elements) return;
    // An instance can be given another class, unless its own is immutable.
    const bool can_change_type = (is_fetched && source.kind != Kind::InstanceDict) ||
                                 PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_IMMUTABLETYPE) == 0;
    if (guard.type != nullptr && can_change_type) add(Test::Type, id, 0, guard.type);
    if (guard.constant && is_fetched && guard.constant.get() != value)
      add(Test::Constant, id, 0, &guard.constant);
    if (guard.length >= 0 && (is_fetched || !PyTuple_Check(value))) add(Test::Length, id, guard.length);
    if (guard.tensor) add(Test::Tensor, id, 0, guard.tensor.get());
  }

  void remember_what_is_needed() {
    const auto is_live = [&](SourceId id) { return standings_[id] == Standing::Live; };
    std::vector<SourceId> needed = checker_.wanted_;
    for (const SourceId id : witness_.live) {
      const Guard& guard = guards_[id];
      needed.insert(needed.end(), {guard.source.base, guard.same_as});
      needed.insert(needed.end(), guard.source.operands.begin(), guard.source.operands.end());
    }
    witness_.checks_distinctness =
        std::ranges::any_of(guards_.distinct, is_live) ||
        (!guards_.distinct.empty() && std::ranges::any_of(guards_.bystanders, is_live));
    if (witness_.checks_distinctness) {
      needed.insert(needed.end(), guards_.distinct.begin(), guards_.distinct.end());
      needed.insert(needed.end(), guards_.bystanders.begin(), guards_.bystanders.end());
    }
    std::vector<bool> is_taken(values_.size());
    for (const SourceId id : needed) {
      if (id == kNoSource || is_live(id) || is_taken[id]) continue;
      is_taken[id] = true;
      witness_.remembered.emplace_back(id, values_[id]);
    }
  }

  Checker& checker_;
  const GuardSet& guards_;
  std::span<const Ref> values_;
  std::vector<Standing> standings_;
  std::vector<bool> is_versioned_;
  std::vector<bool> is_needed_;
  Witness witness_;
};

Checker::Checker(std::shared_ptr<const GuardSet> guards, std::vector<SourceId> wanted)
    : guards_(std::move(guards)), wanted_(std::move(wanted)) {}

Checker::~Checker() = default;

Ref Checker::gather(std::span<const Ref> values) const {
  Ref tuple = steal_or_throw(PyTuple_New(std::ssize(wanted_)));
  Py_ssize_t index = 0;
  for (const SourceId id : wanted_) PyTuple_SET_ITEM(tuple.get(), index++, Py_NewRef(values[id].get()));
  return tuple;
}

Ref Checker::check_live(const Witness& witness, std::span<PyObject* const> arguments) {
  std::vector<Ref> values = std::move(spare_values_);
  values.resize(guards_->size());
  for (const auto& [id, object] : witness.remembered) values[id] = Ref::create(object);
  const bool holds = std::ranges::all_of(witness.live, [&](SourceId id) {
    const Guard& guard = (*guards_)[id];
    values[id] = fetch(guard.source, values, arguments);
    return guard.accepts(values[id], values);
  });
  Ref wanted =
      holds && (!witness.checks_distinctness || guards_->are_distinct(values)) ? gather(values) : Ref();
  for (const auto& entry : witness.remembered) values[entry.first] = Ref();
  for (const SourceId id : witness.live) values[id] = Ref();
  spare_values_ = std::move(values);
  return wanted;
}

Ref Checker::check(std::span<PyObject* const> arguments, const Modes& modes) {
  if (modes != guards_->modes || guards_->is_stale()) return {};
  if (const std::shared_ptr<const Witness> witness = witness_) {
    const auto is_unchanged = [&](const Comparison& comparison) { return holds(comparison, arguments); };
    if (std::ranges::all_of(witness->comparisons, is_unchanged)) return check_live(*witness, arguments);
  }
  std::vector<Ref> values;
  if (!guards_->holds(arguments, modes, values)) return {};
  witness_ = Learner(*this, values).learn();
  return gather(values);
}

}  // namespace torchtrace
