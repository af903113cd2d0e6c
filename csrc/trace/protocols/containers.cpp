// The contents of tuples, lists, dicts and sets, and how much of an outside one has been read.
#include <algorithm>

#include "python/introspection.h"
#include "python/native_function.h"
#include "trace/effects/lifetimes.h"
#include "trace/protocols/keys.h"

namespace torchtrace {
namespace {

// An entry, and its node in the table of positions.
constexpr std::size_t kBytesPerDictEntry = 96;

// Of an outside container that is about to be read item by item.
Py_ssize_t readable_length(Trace& trace, Value* container) {
  const Py_ssize_t size = trace.guard_length(container);
  if (size > trace.settings.limits.nodes)
    graph_break(Reason::Limit, "node_limit, by a container of " + std::to_string(size) + " items");
  return size;
}

Values read_items(Trace& trace, Value* sequence) {
  const Py_ssize_t size = readable_length(trace, sequence);
  Values items;
  for (int index = 0; index < size; ++index) {
    items.push_back(
        trace.read({.kind = Source::Kind::SequenceItem, .base = sequence->source, .index = index}));
  }
  return items;
}

Values read_elements(Trace& trace, Value* container) {
  const Py_ssize_t size = readable_length(trace, container);
  if (size == 0) return {};
  Value* elements = trace.read({.kind = Source::Kind::Elements, .base = container->source});
  // As happens to an OrderedDict that dict's own methods have changed.
  if (elements == nullptr || PyTuple_GET_SIZE(elements->real.get()) != size)
    unsupported("a " + type_name(container) + " whose order is out of step with its contents");
  return items_of(trace, elements);
}

void note_write(Trace& trace, List* list) {
  check_write(trace, list);
  if (list->is_outside() && !list->is_written) trace.journal.written_lists.push_back(list);
  list->is_written = list->is_outside();
  trace.journal.outside_list_writes += list->is_written ? 1 : 0;
}

// Runs an operation on the dict's table, which a key's __eq__ must then keep away from.
template <typename Search>
auto searching(Dict* dict, const Search& search) {
  if (std::exchange(dict->is_being_searched, true))
    unsupported("a key whose __eq__ uses the dict that it is in");
  auto result = comparing_keys(search);
  dict->is_being_searched = false;
  return result;
}

void put(Dict* dict, const Key& key, Dict::Entry entry) {
  const auto [position, is_new] = searching(
      dict, [&] { return dict->positions.try_emplace(key, static_cast<int>(dict->entries.size())); });
  if (is_new) {
    dict->entries.push_back(entry);
    ++dict->size;
    ++dict->key_changes;
    return;
  }
  dict->entries[position->second].value = entry.value;
}

void remove(Dict* dict, const Key& key) {
  const auto position = searching(dict, [&] { return dict->positions.find(key); });
  if (position == dict->positions.end()) return;
  dict->entries[position->second].value = nullptr;
  dict->positions.erase(position);
  --dict->size;
  ++dict->key_changes;
}

void store_loaded(Dict* dict, const Key& key, Dict::Entry entry) {
  entry.value != nullptr ? put(dict, key, entry) : remove(dict, key);
}

Value* read_entry(Trace& trace, Dict* dict, Value* key) {
  Source source = {.kind = Source::Kind::DictItem, .base = dict->source};
  if (key->kind == Value::Kind::Constant && key->is_pinned && !(key->is_outside() && is_nan(key->real))) {
    source.object = key->real;
  } else {
    source.operands = {key->source};
  }
  return trace.read(std::move(source));
}

}  // namespace

const Values& items_of(Trace& trace, Tuple* tuple) {
  if (tuple->is_loaded) return tuple->items;
  if (tuple->is_pinned) {
    for (PyObject* item : tuple_items(tuple->real)) tuple->items.push_back(trace.known(item));
  } else {
    tuple->items = read_items(trace, tuple);
  }
  tuple->is_loaded = true;
  return tuple->items;
}

const Values& items_of(Trace& trace, List* list) {
  note_read(trace, list);
  if (list->is_loaded) return list->items;
  list->original = PyList_Check(list->real.get()) ? read_items(trace, list) : read_elements(trace, list);
  list->items.insert(list->items.begin(), list->original.begin(), list->original.end());
  list->is_loaded = true;
  return list->items;
}

const Values& items_of(Trace& trace, Value* sequence) {
  if (Tuple* tuple = as<Tuple>(sequence)) return items_of(trace, tuple);
  return items_of(trace, require<List>(sequence));
}

Values& writable_items(Trace& trace, List* list) {
  items_of(trace, list);
  if (list->is_outside()) check_replaced_items(trace, list);
  note_write(trace, list);
  return list->items;
}

void append(Trace& trace, List* list, Value* item) {
  trace.budget.count_bytes(2 * sizeof(Value*));
  list->items.push_back(item);
  note_write(trace, list);
}

Dict* make_dict(Trace& trace, PyTypeObject* type) { return trace.make<Dict>(type); }

Value* dict_get(Trace& trace, Dict* dict, Value* key) {
  key = resolve(key);
  if (!dict->is_loaded && !dict->is_written) {
    // Looking the key up on each call depends neither on its value nor on the dict's other keys.
    const bool is_computed = is_variable(key) || is_address(key) ||
                             key->type == global_type<"weakref", "ref">() ||
                             (key->type == &PyTuple_Type && !key->is_outside());
    if (Value* twin = is_computed ? with_source(trace, key) : nullptr) {
      if (PyObject_Hash(twin->real) != -1) return read_entry(trace, dict, twin);
      raise(trace, PythonError());
    }
  }
  if (dict->is_outside() && has_address(trace, key) && trace.guard_length(dict) > 0)
    unsupported("an id() as the key of an existing dict");
  // Looking one up, as deepcopy does for every number, can only succeed if one has been stored.
  const bool has_stored_ids_of_constants = trace.has_compared_ids_of_constants;
  const Key hashed = key_for(trace, key);
  trace.has_compared_ids_of_constants = has_stored_ids_of_constants;
  note_read(trace, dict, hashed.hash);
  const auto find = [&] { return searching(dict, [&] { return dict->positions.find(hashed); }); };
  if (!dict->is_loaded && !Trace::has_source(key) && find() == dict->positions.end()) load(trace, dict);
  const auto position = find();
  if (position != dict->positions.end()) return dict->entries[position->second].value;
  if (dict->is_loaded) return nullptr;
  Value* value = read_entry(trace, dict, key);
  put(dict, hashed, {key, value});
  return value;
}

void dict_store(Trace& trace, Dict* dict, Value* key, Value* value) {
  const Key hashed = key_for(trace, key);
  check_write(trace, dict, hashed.hash);
  if (dict->is_outside()) {
    check_replaced_item(trace, dict, resolve(key));
    trace.mark_written(dict);
    const auto known = searching(dict, [&] { return dict->positions.find(hashed); });
    if (value == nullptr) note_removal(trace, dict);
    Value* old = known != dict->positions.end() ? dict->entries[known->second].value : nullptr;
    if (old != nullptr) note_replacement(trace, old);
    if (old == nullptr && (known != dict->positions.end() || dict->is_loaded))
      note_insertion(trace, dict, resolve(key));
  }
  const std::size_t entry_count = dict->entries.size();
  if (dict->is_loaded) {
    store_loaded(dict, hashed, {key, value});
  } else {
    put(dict, hashed, {key, value});
    dict->early_writes.push_back({key, value});
  }
  trace.budget.count_bytes((dict->entries.size() - entry_count) * kBytesPerDictEntry);
}

void dict_set(Trace& trace, Dict* dict, Value* key, Value* value) {
  dict_store(trace, dict, key, value);
  if (!dict->is_outside()) return;
  PyTypeObject* base = PyODict_Check(dict->real.get()) ? &PyODict_Type : &PyDict_Type;
  if (value != nullptr) {
    trace.add_effect(find_in_mro(base, "__setitem__"_py), {dict, key, value});
  } else {
    trace.add_effect(find_in_mro(base, "__delitem__"_py), {dict, key});
  }
}

Py_ssize_t dict_size(Trace& trace, Dict* dict) {
  if (!dict->is_loaded && !dict->is_written) return trace.guard_length(dict);
  load(trace, dict);
  return dict->size;
}

void load(Trace& trace, Dict* dict) {
  note_read(trace, dict);
  if (dict->is_loaded) return;
  const auto seen = std::exchange(dict->entries, {});
  const auto seen_at = std::exchange(dict->positions, {});
  dict->size = 0;
  for (Value* element : read_elements(trace, dict)) {
    Value* key = resolve(element);
    const Key hashed = key_for(trace, key);
    // What was written is put right below, so only its place in the order matters here.
    const auto earlier = searching(dict, [&] { return seen_at.find(hashed); });
    Value* value = earlier != seen_at.end() ? seen[earlier->second].value : read_entry(trace, dict, key);
    if (value == nullptr && earlier == seen_at.end()) unsupported("a dict with a key whose hash has changed");
    put(dict, hashed, {key, value});
  }
  for (const Dict::Entry& write : dict->early_writes) store_loaded(dict, key_for(trace, write.key), write);
  dict->is_loaded = true;
}

std::vector<Dict::Entry> entries_of(Trace& trace, Dict* dict) {
  load(trace, dict);
  trace.budget.count_items(dict->entries.size());
  std::vector<Dict::Entry> entries;
  std::ranges::copy_if(dict->entries, std::back_inserter(entries),
                       [](const Dict::Entry& entry) { return entry.value != nullptr; });
  return entries;
}

Set* make_set(Trace& trace, const Values& items, PyTypeObject* type) {
  std::vector<Ref> keys;
  for (Value* item : items) keys.push_back(key_for(trace, item).object);
  auto* set = trace.make<Set>(type);
  const bool is_frozen = PyType_IsSubtype(type, &PyFrozenSet_Type) != 0;
  set->keys = comparing_keys([&] {
    return steal_or_throw((is_frozen ? PyFrozenSet_New : PySet_New)(torchtrace::make_tuple(keys)));
  });
  trace.budget.count_bytes(footprint(set->keys));
  return set;
}

PyObject* keys_of(Trace& trace, Set* set) {
  if (trace.hash_inputs.depth > 0 && set->type != &PyFrozenSet_Type)
    unsupported("a key whose __hash__ or __eq__ reads a set");
  if (set->keys) return set->keys;
  const Set* copy = make_set(trace, read_elements(trace, set), set->type);
  if (has_proxy(copy->keys)) return set->keys = copy->keys;
  // Other outside objects are their own keys, and the set's own layout decides the order of what is made of
  // it.
  set->keys = PyFrozenSet_CheckExact(set->real.get()) ? set->real : steal_or_throw(PySet_New(set->real));
  return set->keys;
}

Values items_of(Trace& trace, Set* set) {
  if (set->is_outside() && !set->is_written) return read_elements(trace, set);  // a copy's order can differ
  Values items;
  const Ref keys = steal_or_throw(PySequence_Tuple(keys_of(trace, set)));
  trace.budget.count_items(tuple_items(keys).size());
  for (PyObject* key : tuple_items(keys)) items.push_back(value_of_key(trace, key));
  return items;
}

}  // namespace torchtrace
