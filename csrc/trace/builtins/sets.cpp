// Methods of set and frozenset. Each is run for real, on the real set of keys that a Set value holds.
#include <algorithm>

#include "python/introspection.h"
#include "python/native_function.h"
#include "trace/builtins/builtin.h"
#include "trace/effects/lifetimes.h"
#include "trace/protocols/keys.h"

namespace torchtrace {
namespace {

enum Traits : std::uint8_t {
  kWrites = 1,
  kTakesItem = 2,  // rather than iterables
  kOperator = 4,   // its operand must be a set
};

Value* from_real(Trace& trace, Set* self, const Ref& result) {
  if (result.get() == self->keys.get()) return self;
  if (!PyAnySet_Check(result.get())) return trace.constant(result);
  auto* set = trace.make<Set>(Py_TYPE(result.get()));
  set->keys = result;
  trace.budget.count_bytes(footprint(result));
  return set;
}

Value* trace_method(const Invocation& call) {
  Trace& trace = call.trace;
  auto* self = require<Set>(call[0]);
  if ((call.datum & kWrites) != 0 && self->is_outside() && PyDescr_NAME(call.callee) != "add"_py)
    check_replaced_items(trace, self);
  std::vector<Ref> real = {Ref::create(keys_of(trace, self))};
  Values replayed = {self};
  for (Value* operand : call.args.without_first().positional) {
    if ((call.datum & kTakesItem) != 0) {
      if (self->is_outside() && has_address(trace, operand) && trace.guard_length(self) > 0) return nullptr;
      real.push_back(key_for(trace, operand).object);
    } else if (Set* set = as<Set>(operand)) {
      real.push_back(Ref::create(keys_of(trace, set)));
      if (self->is_outside()) operand = make_set(trace, items_of(trace, set));
    } else if ((call.datum & kOperator) != 0) {
      return not_implemented(trace);
    } else {
      // A set makes room for all of a dict's keys at once, which decides its order.
      const bool is_dict = type_of(operand) == &PyDict_Type && !self->is_outside();
      operand = trace.tuple(collect(trace, operand));
      std::vector<Ref> keys;
      for (Value* item : items_of(trace, operand)) keys.push_back(key_for(trace, item).object);
      real.push_back(torchtrace::make_tuple(keys));
      if (is_dict)
        real.back() =
            comparing_keys([&] { return call_python(global<"builtins", "dict.fromkeys">(), real.back()); });
    }
    replayed.push_back(operand);
  }
  const std::size_t bytes = footprint(real[0]);
  const Ref result = Ref::steal(PyObject_Call(call.callee, torchtrace::make_tuple(real), nullptr));
  trace.budget.count_bytes(std::max(footprint(real[0]), bytes) - bytes);
  if (!result) {
    PyErr_Clear();
    rethrow_from_proxy();
    if ((call.datum & kTakesItem) != 0) raise(trace, PyExc_KeyError, Values{call[1]});
    return nullptr;
  }
  if ((call.datum & kWrites) != 0 && self->is_outside()) {
    self->is_written = true;
    trace.add_effect(call.callee, std::move(replayed));
  }
  return from_real(trace, self, result);
}

// Asking an outside set about one item doesn't depend on the others.
Value* trace_contains(const Invocation& call) {
  const Set* self = require<Set>(call[0]);
  if (!self->keys && as<Constant>(call[1]) != nullptr) return trace_reading(call);
  return trace_method(call);
}

Value* trace_length(const Invocation& call) {
  auto* self = require<Set>(call[0]);
  return call.trace.integer(self->keys ? PySet_GET_SIZE(self->keys.get()) : call.trace.guard_length(self));
}

Value* trace_iter(const Invocation& call) {
  auto* self = require<Set>(call[0]);
  Iterator* iterator =
      make_iterator(call.trace, call.trace.tuple(items_of(call.trace, self)), Iterator::Over::Sequence);
  if (PyType_IsSubtype(self->type, &PySet_Type) != 0) iterator->original = self;
  return iterator;
}

Value* trace_pop(const Invocation& call) {
  auto* self = require<Set>(call[0]);
  if (self->is_outside() || PySet_GET_SIZE(self->keys.get()) == 0) return nullptr;
  return value_of_key(call.trace, call.trace.keep(steal_or_throw(PySet_Pop(self->keys))));
}

Value* trace_frozenset(const Invocation& call) {
  if (call.size() == 1 && type_of(call[0]) == &PyFrozenSet_Type) return call[0];
  return make_set(call.trace, call.size() == 1 ? collect(call.trace, call[0]) : Values(), &PyFrozenSet_Type);
}

const BuiltinTable sets_table = {
    {"builtins", "frozenset", trace_frozenset, 0, 1},
    {"builtins", "set.__contains__ frozenset.__contains__", trace_contains, 2, 2, kTakesItem},
    {"builtins", "set.__len__ frozenset.__len__", trace_length, 1, 1},
    {"builtins", "set.__iter__ frozenset.__iter__", trace_iter, 1, 1},
    {"builtins", "set.pop", trace_pop, 1, 1},
    {"builtins", "set.add set.discard set.remove", trace_method, 2, 2, kWrites | kTakesItem},
    {"builtins",
     "set.__init__ set.clear set.update set.difference_update set.intersection_update "
     "set.symmetric_difference_update",
     trace_method, 1, 16, kWrites},
    {"builtins", "set.__ior__ set.__iand__ set.__isub__ set.__ixor__", trace_method, 2, 2,
     kWrites | kOperator},
    {"builtins",
     "set.copy set.union set.intersection set.difference set.symmetric_difference set.issubset "
     "set.issuperset "
     "set.isdisjoint frozenset.copy frozenset.union frozenset.intersection frozenset.difference "
     "frozenset.symmetric_difference frozenset.issubset frozenset.issuperset frozenset.isdisjoint",
     trace_method, 1, 16},
    {"builtins",
     "set.__or__ set.__and__ set.__sub__ set.__xor__ set.__ror__ set.__rand__ set.__rsub__ set.__rxor__ "
     "set.__eq__ "
     "set.__ne__ set.__lt__ set.__le__ set.__gt__ set.__ge__ frozenset.__or__ frozenset.__and__ "
     "frozenset.__sub__ "
     "frozenset.__xor__ frozenset.__ror__ frozenset.__rand__ frozenset.__rsub__ frozenset.__rxor__ "
     "frozenset.__eq__ "
     "frozenset.__ne__ frozenset.__lt__ frozenset.__le__ frozenset.__gt__ frozenset.__ge__",
     trace_method, 2, 2, kOperator},
};

}  // namespace
}  // namespace torchtrace
