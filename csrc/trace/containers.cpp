// The contents of tuples, lists, dicts and sets, and how much of an outside one has been read.
#include <algorithm>

#include "python/introspection.h"
#include "python/native_function.h"
#include "trace/protocols.h"

namespace torchtrace {
namespace {

Values read_items(Trace& trace, Value* sequence) {
  const Py_ssize_t size = trace.guard_length(sequence);
  if (size > trace.settings.limits.nodes) {
    graph_break(Reason::Limit, "node_limit, by a container of " + std::to_string(size) + " items");
  }
  Values items;
  for (int index = 0; index < size; ++index) {
    items.push_back(
        trace.read({.kind = Source::Kind::SequenceItem, .base = sequence->source, .index = index}));
  }
  return items;
}

Values read_elements(Trace& trace, Value* container) {
  if (trace.guard_length(container) == 0) return {};
  return items_of(trace, trace.read({.kind = Source::Kind::Elements, .base = container->source}));
}

bool is_compared_by_identity(Trace& trace, Value* value) {
  const auto inherits = [&](PyObject* name, PyTypeObject* from) {
    return resolve(type_attribute(trace, value->type, name))->real.get() == find_in_mro(from, name);
  };
  // A tensor's == is elementwise, but its hash is its address, so two keys are never compared.
  if (value->kind == Value::Kind::Tensor) return inherits("__hash__"_py, global_type<"torch", "Tensor">());
  return inherits("__eq__"_py, &PyBaseObject_Type) && inherits("__hash__"_py, &PyBaseObject_Type);
}

Ref key_object(Trace& trace, Value* value) {
  check_stack();
  value = resolve(value);
  if (value->kind == Value::Kind::Constant) return Ref::create(trace.pin(value));
  if (value->kind == Value::Kind::Tuple && value->type->tp_richcompare == PyTuple_Type.tp_richcompare) {
    std::vector<Ref> items;
    for (Value* item : Values(items_of(trace, value))) items.push_back(key_object(trace, item));
    Ref tuple = torchtrace::make_tuple(items);
    trace.keyed_by_identity[trace.keep(tuple)] = value;
    return tuple;
  }
  if (value->type == &PyFrozenSet_Type) {
    Ref keys = Ref::create(keys_of(trace, require<Set>(value)));
    trace.keyed_by_identity[keys] = value;
    return keys;
  }
  if (is_enum_member(value) ||
      (value->is_outside() && value->type == global_type<"types", "MethodWrapperType">()) ||
      (value->is_outside() && PyCFunction_Check(value->real.get()) && value->is_pinned)) {
    trace.pin(value);
  } else if (!is_address(value) && !is_compared_by_identity(trace, value)) {
    unsupported("a " + type_name(value) + " as a dict key or set item");
  }
  trace.keyed_by_identity[identity_of(value)] = value;
  return value->real;
}

void put(Dict* dict, const Key& key, Dict::Entry entry) {
  const auto [position, is_new] = dict->positions.try_emplace(key, static_cast<int>(dict->entries.size()));
  if (is_new) {
    dict->entries.push_back(entry);
    ++dict->size;
    ++dict->key_changes;
    return;
  }
  dict->entries[position->second].value = entry.value;
}

void remove(Dict* dict, const Key& key) {
  const auto position = dict->positions.find(key);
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
  if (key->kind == Value::Kind::Constant && key->is_pinned) {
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
  if (list->is_loaded) return list->items;
  const Values original =
      PyList_Check(list->real.get()) ? read_items(trace, list) : read_elements(trace, list);
  list->items.insert(list->items.begin(), original.begin(), original.end());
  list->is_loaded = true;
  return list->items;
}

const Values& items_of(Trace& trace, Value* sequence) {
  if (Tuple* tuple = as<Tuple>(sequence)) return items_of(trace, tuple);
  return items_of(trace, require<List>(sequence));
}

Values& writable_items(Trace& trace, List* list) {
  items_of(trace, list);
  list->is_written = list->is_outside();
  return list->items;
}

void append(List* list, Value* item) {
  list->items.push_back(item);
  list->is_written = list->is_outside();
}

PyObject* identity_of(Value* value) {
  if (!value->real) value->real = call_python(as_object(&PyBaseObject_Type));
  value->identity_matters = true;
  return value->real;
}

Key key_for(Trace& trace, Value* value) {
  Ref object = key_object(trace, value);
  const Py_hash_t hash = PyObject_Hash(object);
  if (hash == -1) raise(trace, PythonError());
  return {std::move(object), hash};
}

Value* value_of_key(Trace& trace, PyObject* key) {
  const auto found = trace.keyed_by_identity.find(key);
  return found != trace.keyed_by_identity.end() ? found->second : trace.known(key);
}

Dict* make_dict(Trace& trace, PyTypeObject* type) { return trace.make<Dict>(type); }

Value* dict_get(Trace& trace, Dict* dict, Value* key) {
  key = resolve(key);
  if (dict->is_outside() && is_address(key)) unsupported("an id() as the key of an existing dict");
  if (!dict->is_loaded && !dict->is_written && is_variable(key)) return read_entry(trace, dict, key);
  const Key hashed = key_for(trace, key);
  if (!dict->is_loaded && !Trace::has_source(key)) load(trace, dict);
  if (const auto position = dict->positions.find(hashed); position != dict->positions.end()) {
    return dict->entries[position->second].value;
  }
  if (dict->is_loaded) return nullptr;
  Value* value = read_entry(trace, dict, key);
  put(dict, hashed, {key, value});
  return value;
}

void dict_store(Trace& trace, Dict* dict, Value* key, Value* value) {
  const Key hashed = key_for(trace, key);
  if (dict->is_outside()) trace.mark_written(dict);
  if (dict->is_loaded) {
    store_loaded(dict, hashed, {key, value});
  } else {
    put(dict, hashed, {key, value});
    dict->early_writes.push_back({key, value});
  }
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
  if (dict->is_loaded) return;
  const auto seen = std::exchange(dict->entries, {});
  const auto seen_at = std::exchange(dict->positions, {});
  dict->size = 0;
  for (Value* element : read_elements(trace, dict)) {
    Value* key = resolve(element);
    const Key hashed = key_for(trace, key);
    // What was written is put right below, so only its place in the order matters here.
    const auto earlier = seen_at.find(hashed);
    Value* value = earlier != seen_at.end() ? seen[earlier->second].value : read_entry(trace, dict, key);
    put(dict, hashed, {key, value});
  }
  for (const Dict::Entry& write : dict->early_writes) store_loaded(dict, key_for(trace, write.key), write);
  dict->is_loaded = true;
}

std::vector<Dict::Entry> entries_of(Trace& trace, Dict* dict) {
  load(trace, dict);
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
  set->keys = steal_or_throw((is_frozen ? PyFrozenSet_New : PySet_New)(torchtrace::make_tuple(keys)));
  return set;
}

PyObject* keys_of(Trace& trace, Set* set) {
  if (set->keys) return set->keys;
  // Outside objects are their own keys, so once each is guarded a copy of the set will do.
  for (Value* item : read_elements(trace, set)) key_for(trace, item);
  set->keys = PyFrozenSet_CheckExact(set->real.get()) ? set->real : steal_or_throw(PySet_New(set->real));
  return set->keys;
}

Values items_of(Trace& trace, Set* set) {
  if (set->is_outside() && !set->is_written) return read_elements(trace, set);  // a copy's order can differ
  Values items;
  const Ref keys = steal_or_throw(PySequence_Tuple(keys_of(trace, set)));
  for (PyObject* key : tuple_items(keys)) items.push_back(value_of_key(trace, key));
  return items;
}

}  // namespace torchtrace
