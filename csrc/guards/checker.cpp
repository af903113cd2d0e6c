#include "guards/checker.h"

#include <algorithm>
#include <functional>
#include <map>

#include "python/introspection.h"
#include "python/objects.h"
#include "python/versions.h"
#include "python/words.h"

namespace torchtrace {
namespace {

using Kind = Source::Kind;

// Something that has changed this often is expected to change again.
constexpr int kRestless = 2;

// A fact about a remembered object that no Word can say. Nothing owns the object: it is safe to look at
// because the words and comparisons before this one have shown that it can still be reached, and none of them
// can run Python code.
struct Comparison {
  enum class Test : std::uint8_t { Argument, HandledException, Constant, InstanceDict, Fetch };
  Test test;
  std::uint32_t words_before;
  PyObject* object;
  const void* expected;
  const Source* source;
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
    case Test::Argument: return arguments[comparison.source->index] == object;
    case Test::HandledException: return handled_exception().get() == object;
    case Test::Constant: return is_same_constant(object, *static_cast<const Ref*>(comparison.expected));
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
  std::vector<Word> words;
  std::vector<Comparison> comparisons;
  std::vector<std::pair<PyObject*, const TensorPattern*>> tensors;

  std::vector<SourceId> live;
  std::vector<std::pair<SourceId, PyObject*>> remembered;  // those that live guards need
  std::vector<PyObject*> wanted;                           // None where the source is live
  std::vector<std::size_t> live_places;                    // of those

  // The objects that must be distinct: the remembered ones, sorted, and the live ones.
  struct Objects {
    std::vector<const PyObject*> remembered;
    std::vector<SourceId> live;
  };
  Objects distinct;
  Objects bystanders;

  std::map<std::size_t, SourceId> instance_dicts;  // by their words

  // It leaves `word` at the first that it has not seen to hold.
  bool is_unchanged(std::span<PyObject* const> arguments, const Word*& word) const {
    word = words.data();
    const auto do_words_hold = [&](std::size_t count) {
      const Word* const end = words.data() + count;
      return (word = std::find_if_not(word, end, std::mem_fn(&Word::holds))) == end;
    };
    for (const Comparison& comparison : comparisons) {
      if (!do_words_hold(comparison.words_before) || !holds(comparison, arguments)) return false;
    }
    return do_words_hold(words.size()) &&
           std::ranges::all_of(tensors, [](const auto& each) { return matches(each.first, *each.second); });
  }

  // The remembered objects were distinct when they were learned.
  bool are_live_ones_distinct(std::span<const Ref> values) const {
    std::vector<const PyObject*> objects(distinct.live.size());
    std::ranges::transform(distinct.live, objects.begin(), [&](SourceId id) { return values[id].get(); });
    std::ranges::sort(objects);
    const auto is_remembered = [&](const PyObject* object) {
      return std::ranges::binary_search(distinct.remembered, object) ||
             std::ranges::binary_search(bystanders.remembered, object);
    };
    const auto is_among_distinct = [&](SourceId id) {
      const PyObject* object = values[id];
      return std::ranges::binary_search(objects, object) ||
             std::ranges::binary_search(distinct.remembered, object);
    };
    return std::ranges::adjacent_find(objects) == objects.end() &&
           std::ranges::none_of(objects, is_remembered) &&
           std::ranges::none_of(bystanders.live, is_among_distinct);
  }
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
  Shared<const Witness> learn() && {
    note_changes();
    find_needed_tuples();
    for (SourceId id = 0; id < guards_.size(); ++id) {
      standings_[id] = standing_of(id);
      if (standings_[id] == Standing::Implied && !is_current(id)) return nullptr;
      standings_[id] == Standing::Live ? witness_.live.push_back(id) : add_comparisons(id);
    }
    remember_what_is_needed();
    return share<Witness>(std::move(witness_));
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
    if (!is_versioned_[id]) {
      const std::optional<Word> word = word_of_version(values_[id], history.version);
      if (!word) return false;
      witness_.words.push_back(*word);
    }
    return is_versioned_[id] = true;
  }

  Standing standing_of(SourceId id) {
    const Guard& guard = guards_[id];
    const Source& source = guard.source;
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
      case Kind::HandledException:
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

  void add(Test test, SourceId id, const void* expected, const Source* source) {
    const auto words_before = static_cast<std::uint32_t>(witness_.words.size());
    witness_.comparisons.push_back({test, words_before, values_[id], expected, source});
  }

  void add_fetch(SourceId id) {
    const Source& source = guards_[id].source;
    if (source.kind == Kind::Argument) return add(Test::Argument, id, nullptr, &source);
    if (source.kind == Kind::HandledException) return add(Test::HandledException, id, nullptr, nullptr);
    PyObject* base = values_[source.base];
    const std::optional<Word> word =
        source.kind == Kind::InstanceDict ? word_of_instance_dict(base, values_[id])
        : source.kind == Kind::Field      ? word_of_field(base, source.object, values_[id])
                                          : std::nullopt;
    if (word && source.kind == Kind::InstanceDict) witness_.instance_dicts[witness_.words.size()] = id;
    if (word) return witness_.words.push_back(*word);
    add(source.kind == Kind::InstanceDict ? Test::InstanceDict : Test::Fetch, source.base, values_[id].get(),
        &source);
  }

  void add_comparisons(SourceId id) {
    const Guard& guard = guards_[id];
    PyObject* value = values_[id];
    const bool is_fetched = standings_[id] == Standing::Fetched;
    if (is_fetched) add_fetch(id);
    if (value == nullptr || guard.source.kind == Kind::Elements) return;
    // An instance can be given another class, unless its own is immutable.
    const bool can_change_type = (is_fetched && guard.source.kind != Kind::InstanceDict) ||
                                 PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_IMMUTABLETYPE) == 0;
    if (guard.type != nullptr && can_change_type) witness_.words.push_back(word_of_type(value, guard.type));
    if (guard.constant && is_fetched && guard.constant.get() != value)
      add(Test::Constant, id, &guard.constant, nullptr);
    if (guard.length >= 0 && (is_fetched || !PyTuple_Check(value)))
      witness_.words.push_back(word_of_length(value, guard.length));
    if (guard.tensor) witness_.tensors.emplace_back(value, guard.tensor.get());
  }

  bool is_live(SourceId id) const { return id != kNoSource && standings_[id] == Standing::Live; }

  Witness::Objects sorted_out(const std::vector<SourceId>& sources) const {
    Witness::Objects objects;
    for (const SourceId id : sources)
      is_live(id) ? objects.live.push_back(id) : objects.remembered.push_back(values_[id]);
    std::ranges::sort(objects.remembered);
    return objects;
  }

  void remember_what_is_needed() {
    std::vector<bool> is_taken(values_.size());
    const auto remember = [&](SourceId id) {
      if (id == kNoSource || is_live(id) || is_taken[id]) return;
      is_taken[id] = true;
      witness_.remembered.emplace_back(id, values_[id]);
    };
    for (const SourceId id : witness_.live) {
      remember(guards_[id].source.base);
      remember(guards_[id].same_as);
      std::ranges::for_each(guards_[id].source.operands, remember);
    }
    for (const SourceId id : checker_.wanted_) {
      if (is_live(id)) witness_.live_places.push_back(witness_.wanted.size());
      witness_.wanted.push_back(is_live(id) ? Py_None : values_[id].get());
    }
    if (guards_.distinct.empty()) return;
    witness_.distinct = sorted_out(guards_.distinct);
    witness_.bystanders = sorted_out(guards_.bystanders);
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

bool Checker::check_live(const Witness& witness, std::span<PyObject* const> arguments, PyObject* wanted) {
  PyObject** items = PySequence_Fast_ITEMS(wanted);
  std::ranges::transform(witness.wanted, items, [](PyObject* item) { return Py_NewRef(item); });
  if (witness.live.empty()) return true;
  std::vector<Ref> values = std::move(spare_values_);
  values.resize(guards_->size());
  for (const auto& [id, object] : witness.remembered) values[id] = Ref::create(object);

  const auto holds = [&](SourceId id) {
    const Guard& guard = (*guards_)[id];
    values[id] = fetch(guard.source, values, arguments);
    return guard.accepts(values[id], values);
  };
  const bool all_hold = std::ranges::all_of(witness.live, holds) &&
                        (guards_->distinct.empty() || witness.are_live_ones_distinct(values));
  if (all_hold) {
    for (const std::size_t place : witness.live_places)
      Py_SETREF(items[place], Py_NewRef(values[wanted_[place]].get()));
  }
  for (const auto& entry : witness.remembered) values[entry.first] = Ref();
  for (const SourceId id : witness.live) values[id] = Ref();
  spare_values_ = std::move(values);
  return all_hold;
}

Ref Checker::check(std::span<PyObject* const> arguments, const Modes& modes) {
  if (modes != guards_->modes) return {};
  if (const Shared<const Witness> witness = witness_) {
    // Made first, since that can run the collector, and nothing owns what is remembered.
    Ref wanted = steal_or_throw(PyTuple_New(std::ssize(wanted_)));
    if (guards_->is_stale()) return {};
    const Word* stop = nullptr;
    if (witness->is_unchanged(arguments, stop))
      return check_live(*witness, arguments, wanted) ? std::move(wanted) : Ref();
    // A new object may have a freed one's address, and the dict that fetching gives it that one's dict's.
    // Their addresses would then hide that they change on each call.
    const auto dict = witness->instance_dicts.find(stop - witness->words.data());
    if (dict != witness->instance_dicts.end()) history_[dict->second].object = nullptr;
  }
  std::vector<Ref> values;
  if (!guards_->holds(arguments, modes, values)) return {};
  ++times_learned_;
  witness_ = Learner(*this, values).learn();
  return gather(values);
}

}  // namespace torchtrace
