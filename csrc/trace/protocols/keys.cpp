// The real objects that hash and compare for traced dict keys and set items.
#include "trace/protocols/keys.h"

#include <algorithm>
#include <exception>

#include "python/introspection.h"
#include "python/native_function.h"
#include "python/package.h"
#include "trace/builtins/builtin.h"
#include "trace/tensors/checks.h"
#include "trace/tensors/late.h"

namespace torchtrace {
namespace {

struct KeyNotes {
  std::unordered_map<PyObject*, Value*> by_identity;  // the values that go by it, by their Key's object
  // Where in a key there has been an id(), and an int that could be a saved one.
  std::set<std::size_t> places_of_addresses;
  std::set<std::size_t> places_of_large_ints;
};

struct Proxy {
  PyObject_HEAD Trace* trace;
  Py_hash_t hash;
};

// A small tuple, and its node in KeyNotes::by_identity.
constexpr std::size_t kBytesPerKey = 96;

thread_local std::exception_ptr proxy_failure;

// Guards and the rewritten code hash and compare the real key again, so doing it must leave no mark.
template <typename Method>
auto without_effects(Trace& trace, const Method& method) {
  const auto marks = [&] {
    return std::tuple(trace.journal.effects.size(), trace.journal.outside_list_writes,
                      trace.recording.tensor_operations);
  };
  const auto before = marks();
  ++trace.hash_inputs.depth;
  try {
    auto result = method();
    --trace.hash_inputs.depth;
    if (marks() == before) return result;
  } catch (const TracedException&) {  // NOLINT(bugprone-empty-catch): it breaks below
  }
  unsupported("a key whose __hash__ or __eq__ raises or has effects");
}

PyObject* compare_proxy(PyObject* self, PyObject* other, int op) {
  Trace& trace = *reinterpret_cast<Proxy*>(self)->trace;
  try {
    Value* left = value_of_key(trace, self);
    Value* right = value_of_key(trace, other);
    if (op == Py_LT) return make_bool(is_true(trace, compare(trace, op, left, right))).release();
    const bool is_equal = without_effects(trace, [&] {
      return is_same(trace, left, right) || is_true(trace, compare(trace, Py_EQ, left, right));
    });
    return make_bool(is_equal == (op == Py_EQ)).release();
  } catch (...) {
    proxy_failure = std::current_exception();
    PyErr_SetNone(PyExc_RuntimeError);
    return nullptr;
  }
}

Py_hash_t hash_proxy(PyObject* self) { return reinterpret_cast<Proxy*>(self)->hash; }

PyTypeObject* proxy_type() {
  static PyType_Slot slots[] = {{Py_tp_hash, reinterpret_cast<void*>(hash_proxy)},
                                {Py_tp_richcompare, reinterpret_cast<void*>(compare_proxy)},
                                {0, nullptr}};
  static PyType_Spec spec = {"torchtrace.KeyProxy", sizeof(Proxy), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  static PyObject* const type = steal_or_throw(PyType_FromSpec(&spec)).release();
  return as_type(type);
}

Py_hash_t traced_hash(Trace& trace, Value* value) {
  if (type_of(type_attribute(trace, type_of(value), "__hash__"_py)) != &PyFunction_Type)
    unsupported("a " + type_name(value) + " as a dict key or set item");
  Value* result = without_effects(trace, [&] { return call_special(trace, value, "__hash__"_py); });
  if (type_of(result) != &PyLong_Type) unsupported("a __hash__ that returns no int");
  PyObject* number = trace.pin(require<Constant>(result));
  const Py_hash_t hash = PyLong_AsSsize_t(number);
  if (hash != -1) return hash;
  PyErr_Clear();
  return PyObject_Hash(number);
}

Ref make_proxy(Trace& trace, Py_hash_t hash) {
  Ref proxy = steal_or_throw(PyType_GenericAlloc(proxy_type(), 0));
  reinterpret_cast<Proxy*>(proxy.get())->trace = &trace;
  reinterpret_cast<Proxy*>(proxy.get())->hash = hash;
  return proxy;
}

bool inherits(Trace& trace, Value* value, PyObject* name, PyTypeObject* from) {
  return resolve(type_attribute(trace, value->type, name))->real.get() == find_in_mro(from, name);
}

bool is_keyed_like(Trace& trace, Value* value, PyTypeObject* base) {
  return inherits(trace, value, "__eq__"_py, base) && inherits(trace, value, "__hash__"_py, base);
}

bool is_compared_by_identity(Trace& trace, Value* value) {
  // A tensor's == is elementwise, but its hash is its address, so two keys are never compared.
  if (value->kind == Value::Kind::Tensor)
    return inherits(trace, value, "__hash__"_py, global_type<"torch", "Tensor">());
  return is_address(value) || is_keyed_like(trace, value, &PyBaseObject_Type);
}

bool could_be_address(PyObject* constant) {
  constexpr long long kLowestAddress = 1 << 22;
  if (!PyLong_CheckExact(constant)) return false;
  int overflow = 0;
  const long long number = PyLong_AsLongLongAndOverflow(constant, &overflow);
  return number >= kLowestAddress && number % alignof(PyObject) == 0;
}

// The key of an id() equals no number, which is wrong if the number is an id() from before the trace.
void keep_addresses_from_numbers(Trace& trace, Value* key, std::size_t place) {
  if (is_address(key)) {
    trace.notes<KeyNotes>().places_of_addresses.insert(place);
  } else if (key->kind == Value::Kind::Constant && could_be_address(key->real)) {
    trace.notes<KeyNotes>().places_of_large_ints.insert(place);
  } else {
    return;
  }
  if (trace.notes<KeyNotes>().places_of_addresses.contains(place) &&
      trace.notes<KeyNotes>().places_of_large_ints.contains(place))
    unsupported("an id() among keys that may be older ones");
}

// `place` tells the items of nested tuples apart, since only those in the same place are compared.
Ref key_object(Trace& trace, Value* value, std::size_t place = 0) {
  constexpr std::size_t kPlacesPerTuple = 31;
  descend(trace);
  value = resolve(settled(trace, value));
  refuse_late({value}, "a dict or set");
  keep_addresses_from_numbers(trace, value, place);
  trace.has_compared_ids_of_constants |= is_address_of_constant(value);
  if (value->kind == Value::Kind::Constant) return Ref::create(trace.pin(value));
  Ref key;
  if (value->type == global_type<"torch", "Size">() ||
      (value->kind == Value::Kind::Tuple && is_keyed_like(trace, value, &PyTuple_Type))) {
    std::vector<Ref> items;
    for (Value* item : Values(items_of(trace, value)))
      items.push_back(key_object(trace, item, place * kPlacesPerTuple + items.size() + 1));
    key = torchtrace::make_tuple(items);
  } else if (value->type == &PyFrozenSet_Type) {
    key = Ref::create(keys_of(trace, require<Set>(value)));
  } else if (is_enum_member(value) ||
             (value->is_outside() && value->type == global_type<"types", "MethodWrapperType">()) ||
             (value->is_pinned && PyCFunction_Check(value->real.get()))) {
    trace.pin(value);
    key = Ref::create(identity_of(value));
  } else {
    key = is_compared_by_identity(trace, value) ? Ref::create(identity_of(value))
                                                : make_proxy(trace, traced_hash(trace, value));
  }
  trace.budget.count_bytes(kBytesPerKey);
  trace.notes<KeyNotes>().by_identity[trace.keep(key)] = value;
  return key;
}

// Whether the hash of its key is that of the object on every call, and owes nothing to an address.
bool has_true_hash(Trace& trace, PyObject* key) {
  if (PyTuple_CheckExact(key))
    return std::ranges::all_of(tuple_items(key), [&](PyObject* item) { return has_true_hash(trace, item); });
  return Py_IS_TYPE(key, proxy_type()) || to_plain(trace, value_of_key(trace, key));
}

Value* trace_hash(const Invocation& call) {
  if (Value* hash = trace_pure(call)) return hash;
  const Key key = key_for(call.trace, call[0]);
  if (has_true_hash(call.trace, key.object)) return call.trace.integer(key.hash);
  const bool is_address_of_outside = resolve(call[0])->is_outside() && !PyTuple_Check(key.object.get());
  return is_address_of_outside ? as_variable(trace_reading(call)) : nullptr;
}

// The real sort does the work, so the comparisons are CPython's own, in its order.
Value* trace_order(const Invocation& call) {
  Trace& trace = call.trace;
  std::vector<Ref> proxies;
  std::unordered_map<PyObject*, long long> positions;
  for (Value* rank : collect(trace, call[0])) {
    PyObject* proxy = trace.keep(make_proxy(trace, 0));
    trace.budget.count_bytes(kBytesPerKey);
    trace.notes<KeyNotes>().by_identity[proxy] = rank;
    positions[proxy] = std::ssize(proxies);
    proxies.push_back(Ref::create(proxy));
  }
  const Ref sorted = make_list(proxies);
  comparing_keys([&] { return check(PyList_Sort(sorted)); });
  Values order;
  for (Py_ssize_t at = 0; at < std::ssize(proxies); ++at)
    order.push_back(trace.integer(positions[PyList_GET_ITEM(sorted.get(), at)]));
  return trace.list(std::move(order));
}

const BuiltinTable keys_table = {
    {"builtins", "hash", trace_hash, 1, 1},
    {package::kIntrinsics, "order", trace_order, 1, 1},
};

}  // namespace

bool has_proxy(PyObject* key) {
  if (!PyTuple_CheckExact(key) && !PyAnySet_CheckExact(key)) return Py_IS_TYPE(key, proxy_type());
  const Ref items = steal_or_throw(PySequence_Tuple(key));
  return std::ranges::any_of(tuple_items(items), has_proxy);
}

bool keeps_order_when_refilled(PyObject* keys) {
  const Ref items = steal_or_throw(PySequence_Tuple(keys));
  const auto is_ordered_by_address = [](PyObject* item) {
    return item != Py_None && Py_TYPE(item)->tp_hash == PyBaseObject_Type.tp_hash;
  };
  if (has_proxy(keys) || std::ranges::any_of(tuple_items(items), is_ordered_by_address)) return true;
  const Ref again = steal_or_throw(PySequence_Tuple(steal_or_throw(PySet_New(items))));
  return std::ranges::equal(tuple_items(items), tuple_items(again));
}

bool has_address(Trace& trace, Value* key) {
  const Tuple* tuple = as<Tuple>(key);
  if (tuple == nullptr || tuple->is_outside()) return is_address(key);
  descend(trace);
  return std::ranges::any_of(tuple->items, [&](Value* item) { return has_address(trace, item); });
}

void note_read(Trace& trace, const Value* container, Py_hash_t key) {
  if (trace.hash_inputs.depth == 0) return;
  if (container->is_written) unsupported("a key whose __hash__ or __eq__ reads what this code has changed");
  trace.hash_inputs.places.emplace(container, key);
}

void check_write(const Trace& trace, const Value* container, Py_hash_t key) {
  const auto& places = trace.hash_inputs.places;
  if (trace.hash_inputs.depth == 0 &&
      (places.contains({container, key}) || places.contains({container, kWhole})))
    unsupported("changing what a key's __hash__ or __eq__ has read");
}

void rethrow_from_proxy() {
  if (proxy_failure) std::rethrow_exception(std::exchange(proxy_failure, nullptr));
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
  const auto found = trace.notes<KeyNotes>().by_identity.find(key);
  return found != trace.notes<KeyNotes>().by_identity.end() ? found->second : trace.known(key);
}

}  // namespace torchtrace
