// The iterator protocol, and the iterators of built-in containers.
#include "python/introspection.h"
#include "python/native_function.h"
#include "python/package.h"
#include "trace/builtins/builtin.h"
#include "trace/builtins/numpy.h"

namespace torchtrace {
namespace {

using Over = Iterator::Over;

// Comparing this many pointers takes as long as visiting one item.
constexpr std::size_t kItemsComparedAtOnce = 64;

// CPython raises if a set changes its size during iteration, or a deque changes at all.
bool has_outgrown_copy(Trace& trace, Iterator* iterator) {
  const Values& copy = items_of(trace, iterator->container);
  if (const Set* set = as<Set>(iterator->original))
    return set->keys && PySet_GET_SIZE(set->keys.get()) != std::ssize(copy);
  trace.budget.count_items(copy.size() / kItemsComparedAtOnce);
  return items_of(trace, iterator->original) != copy;
}

Value* next_in_sequence(Trace& trace, Iterator* iterator) {
  if (iterator->original != nullptr && has_outgrown_copy(trace, iterator))
    unsupported("a " + type_name(iterator->original) + " that changes during iteration");
  if (Constant* constant = as<Constant>(iterator->container)) {
    Ref item = Ref::steal(PySequence_GetItem(trace.pin(constant), iterator->position++));
    if (!item) PyErr_Clear();
    return item ? trace.constant(std::move(item)) : nullptr;
  }
  const Values& items = items_of(trace, iterator->container);
  return iterator->position < std::ssize(items) ? items[iterator->position++] : nullptr;
}

Value* next_in_dict(Trace& trace, Iterator* iterator) {
  const Dict* dict = require<Dict>(iterator->container);
  if (dict->key_changes != iterator->key_changes) unsupported("a dict whose keys change during iteration");
  while (iterator->position < std::ssize(dict->entries)) {
    const auto [key, value] = dict->entries[iterator->position++];
    if (value == nullptr) {
      trace.budget.count_items(1);
      continue;
    }
    if (iterator->over == Over::Items) return trace.tuple({key, value});
    return iterator->over == Over::Keys ? key : value;
  }
  return nullptr;
}

// Looks ahead without consuming anything; the rewritten code advances the real iterator afterwards.
Value* next_from_outside(Trace& trace, Iterator* iterator) {
  if (iterator->container == nullptr) {
    iterator->container = trace.read_call(find_in_mro(iterator->type, "__reduce__"_py), {iterator});
  }
  Value* state = iterator->container;
  if (iterator->type == &PyListIter_Type) {
    Value* args = trace.read({.kind = Source::Kind::SequenceItem, .base = state->source, .index = 1});
    Value* list = trace.read({.kind = Source::Kind::SequenceItem, .base = args->source, .index = 0});
    if (resolve(list)->is_written) graph_break(Reason::OutsideIterator, "its list has changed");
  }
  note_removal(trace, iterator);
  iterator->is_written = true;
  trace.add_effect(global<"builtins", "next">(), {iterator, trace.none()});
  Value* item =
      trace.read({.kind = Source::Kind::Upcoming, .base = state->source, .index = iterator->position++});
  return item != nullptr ? as_variable(item) : nullptr;
}

Value* advance(Trace& trace, Iterator* iterator) {
  if (iterator->is_exhausted) return nullptr;
  Value* item = nullptr;
  switch (iterator->over) {
    case Over::Sequence: item = next_in_sequence(trace, iterator); break;
    case Over::Outside: item = next_from_outside(trace, iterator); break;
    default: item = next_in_dict(trace, iterator);
  }
  iterator->is_exhausted = item == nullptr;
  iterator->yielded += item != nullptr ? 1 : 0;
  return item;
}

PyTypeObject* iterator_type(Value* container, Over over) {
  switch (over) {
    case Over::Keys: return &PyDictIterKey_Type;
    case Over::Values: return &PyDictIterValue_Type;
    case Over::Items: return &PyDictIterItem_Type;
    default:
      if (type_of(container) == &PyRange_Type) return &PyRangeIter_Type;
      return as<List>(container) != nullptr ? &PyListIter_Type : &PyTupleIter_Type;
  }
}

// next() and __next__, which keep a generator's return value in the StopIteration.
Value* trace_next(const Invocation& call) {
  Trace& trace = call.trace;
  if (call.size() == 2) {
    Value* item = next(trace, call[0]);
    return item != nullptr ? item : call[1];
  }
  if (as<Iterator>(call[0]) == nullptr && as<Generator>(call[0]) == nullptr) {
    return PyCFunction_Check(call.callee) ? call_special(trace, call[0], "__next__"_py) : nullptr;
  }
  return yielded_or_stop(trace, delegate(trace, call[0], trace.none(), nullptr));
}

Value* trace_sequence_iter(const Invocation& call) {
  Value* sequence = call[0];
  // A deque may not change while it is iterated, so its items now are those that will be seen.
  if (type_of(sequence) == global_type<"collections", "deque">())
    sequence = call.trace.tuple(items_of(call.trace, sequence));
  if (as<Constant>(sequence) == nullptr) items_of(call.trace, sequence);
  Iterator* iterator = make_iterator(call.trace, sequence, Over::Sequence);
  if (sequence != call[0]) iterator->original = resolve(call[0]);
  return iterator;
}

const BuiltinTable iteration_table = {
    {"builtins", "iter", [](const Invocation& call) { return get_iter(call.trace, call[0]); }, 1, 1},
    {"builtins", "next", trace_next, 1, 2},
    {"types", "GeneratorType.__next__", trace_next, 1, 1},
    {package::kIntrinsics,
     "CallIterator.__next__ ListIterator.__next__ TupleIterator.__next__ RangeIterator.__next__", trace_next,
     1, 1},
    {"types", "GeneratorType.__iter__", [](const Invocation& call) { return call[0]; }, 1, 1},
    {"builtins", "list.__iter__ tuple.__iter__ range.__iter__ str.__iter__ bytes.__iter__",
     trace_sequence_iter, 1, 1},
    {"collections", "deque.__iter__", trace_sequence_iter, 1, 1},
};

}  // namespace

Iterator* make_iterator(Trace& trace, Value* container, Over over) {
  auto* iterator = trace.make<Iterator>(iterator_type(container, over));
  iterator->over = over;
  iterator->container = resolve(container);
  if (Dict* dict = as<Dict>(container)) {
    load(trace, dict);
    iterator->key_changes = dict->key_changes;
  }
  return iterator;
}

Value* get_iter(Trace& trace, Value* iterable) {
  if (is_numpy_array(iterable))
    return call_stand_in(trace, "iterate_over_rows", {iterable, length(trace, iterable)});
  if (Value* method = type_attribute(trace, type_of(iterable), "__iter__"_py);
      method != nullptr && is_none(method))
    raise(trace, PyExc_TypeError, "'" + type_name(iterable) + "' object is not iterable");
  if (Value* iterator = call_special(trace, iterable, "__iter__"_py)) {
    if (type_attribute(trace, type_of(iterator), "__next__"_py) == nullptr)
      unsupported("an __iter__ that returns no iterator");
    return iterator;
  }
  if (type_attribute(trace, type_of(iterable), "__getitem__"_py) == nullptr) {
    raise(trace, PyExc_TypeError, "'" + type_name(iterable) + "' object is not iterable");
  }
  return call_stand_in(trace, "iterate_by_index", {iterable});
}

Value* next(Trace& trace, Value* iterator) {
  if (Iterator* native = as<Iterator>(iterator)) return advance(trace, native);
  if (Generator* generator = as<Generator>(iterator)) {
    const auto [value, has_returned] = send(trace, generator, trace.none());
    return has_returned ? nullptr : value;
  }
  Value* method = type_attribute(trace, type_of(iterator), "__next__"_py);
  if (method == nullptr || type_of(method) == &PyWrapperDescr_Type)
    graph_break(Reason::OutsideIterator, "a " + type_name(iterator));
  try {
    return call_special(trace, iterator, "__next__"_py);
  } catch (const TracedException& raised) {
    if (!is_exception(trace, raised.exception, PyExc_StopIteration)) throw;
    return nullptr;
  }
}

Values collect(Trace& trace, Value* iterable) {
  if (type_of(iterable) == &PyTuple_Type || type_of(iterable) == &PyList_Type) {
    const Values& items = items_of(trace, iterable);
    trace.budget.count_items(items.size());
    return items;
  }
  Values items;
  Value* iterator = get_iter(trace, iterable);
  while (Value* item = next(trace, iterator)) {
    if (std::ssize(items) == trace.settings.limits.nodes)
      graph_break(Reason::Limit, "node_limit, by the length of an iterable");
    items.push_back(item);
  }
  return items;
}

}  // namespace torchtrace
