// Methods of tuple, list and deque that touch their storage. Those that compare items are stand-ins.
#include <algorithm>

#include "python/native_function.h"
#include "python/package.h"
#include "trace/builtins/builtin.h"

namespace torchtrace {
namespace {

Value* like(Trace& trace, Value* model, Values items) {
  if (as<List>(model) != nullptr) return trace.list(std::move(items));
  return trace.tuple(std::move(items));
}

Values& writable(const Invocation& call) { return writable_items(call.trace, require<List>(call[0])); }

bool is_index(Trace& trace, Value* key) {
  return type_attribute(trace, type_of(key), "__index__"_py) != nullptr;
}

// CPython gives back such a tuple itself where the result would be a copy of it.
bool is_exact_tuple(Value* sequence) { return type_of(sequence) == &PyTuple_Type; }

bool is_deque(Value* sequence) { return type_of(sequence) == global_type<"collections", "deque">(); }

std::size_t position(Trace& trace, Py_ssize_t index, std::size_t size, const std::string& error) {
  const auto wrapped = static_cast<std::size_t>(index < 0 ? index + static_cast<Py_ssize_t>(size) : index);
  if (wrapped >= size) raise(trace, PyExc_IndexError, error);
  return wrapped;
}

struct Span {
  Py_ssize_t start = 0;
  Py_ssize_t stop = 0;
  Py_ssize_t step = 1;
  Py_ssize_t count = 0;
};

Span span_of(Trace& trace, Value* slice, std::size_t size) {
  const Ref plain = to_plain(trace, slice);
  if (!plain) unsupported("a slice whose bounds are not constants");
  Span span;
  if (PySlice_Unpack(plain, &span.start, &span.stop, &span.step) < 0) raise(trace, PythonError());
  span.count = PySlice_AdjustIndices(static_cast<Py_ssize_t>(size), &span.start, &span.stop, span.step);
  return span;
}

bool is_untouched_outside(Value* sequence) {
  return sequence->is_outside() && !sequence->is_written &&
         (PyList_Check(sequence->real.get()) || PyTuple_Check(sequence->real.get()));
}

// An outside list that has at most been appended to.
List* as_unread_list(Value* sequence) {
  List* list = as<List>(sequence);
  return list != nullptr && !list->is_loaded && PyList_Check(list->real.get()) ? list : nullptr;
}

// history[-1] doesn't depend on how long the history is. Null if there is no such item.
Value* item_from_end(Trace& trace, List* list, Py_ssize_t index) {
  const Py_ssize_t appended = std::ssize(list->items);
  if (index >= -appended) return list->items[appended + index];
  return trace.read_call(global<"builtins", "list.__getitem__">(), {list, trace.integer(index + appended)});
}

Value* trace_length(const Invocation& call) {
  Value* sequence = resolve(call[0]);
  if (const List* list =
          as_unread_list(sequence)) {  // a length that keeps growing can then become a variable
    Value* before = call.trace.read_call(call.callee, {sequence});
    if (list->items.empty()) return before;
    return binary_op(call.trace, static_cast<int>(BinaryOperator::Add), before,
                     call.trace.integer(std::ssize(list->items)));
  }
  return call.trace.integer(is_untouched_outside(sequence) ? call.trace.guard_length(sequence)
                                                           : std::ssize(items_of(call.trace, sequence)));
}

Value* trace_get_item(const Invocation& call) {
  Trace& trace = call.trace;
  Value* sequence = resolve(call[0]);
  if (is_untouched_outside(sequence) && is_variable(call[1])) {
    if (Value* item = trace.read_call(call.callee, {sequence, call[1]})) return as_variable(item);
  }
  if (List* list = as_unread_list(sequence); list != nullptr && type_of(call[1]) == &PyLong_Type) {
    const Py_ssize_t index = index_from(trace, call[1]);
    if (Value* item = index < 0 ? item_from_end(trace, list, index) : nullptr) return item;
  }
  if (is_index(trace, call[1])) {
    const Py_ssize_t index = index_from(trace, call[1]);  // first, as __index__ may change the list
    const Values& items = items_of(trace, sequence);
    const std::string kind = is_deque(sequence) ? "deque" : type_name(PyDescr_TYPE(call.callee));
    return items[position(trace, index, items.size(), kind + " index out of range")];
  }
  if (type_of(call[1]) != &PySlice_Type || is_deque(sequence)) return nullptr;
  const Values& items = items_of(trace, sequence);
  const Span span = span_of(trace, call[1], items.size());
  if (is_exact_tuple(sequence) && span.step == 1 && span.count == std::ssize(items)) return sequence;
  Values chosen;
  for (Py_ssize_t index = 0; index < span.count; ++index)
    chosen.push_back(items[span.start + index * span.step]);
  return like(trace, sequence, std::move(chosen));
}

// Without a value, this is __delitem__.
Value* trace_set_item(const Invocation& call) {
  Trace& trace = call.trace;
  Value* value = call.optional(2);
  const bool is_slice = type_of(call[1]) == &PySlice_Type;
  if (!is_slice && !is_index(trace, call[1])) return nullptr;
  const Values replacement = value == nullptr ? Values() : is_slice ? collect(trace, value) : Values{value};
  const Py_ssize_t single = is_slice ? 0 : index_from(trace, call[1]);
  if (value == nullptr) note_removal(trace, call[0]);
  Values& items = writable(call);
  Span span = {.count = 1};
  if (is_slice) {
    span = span_of(trace, call[1], items.size());
  } else {
    span.start = static_cast<Py_ssize_t>(
        position(trace, single, items.size(),
                 is_deque(call[0]) ? "deque index out of range" : "list assignment index out of range"));
  }
  if (!is_slice && value != nullptr && resolve(call[0])->is_outside())
    note_replacement(trace, items[span.start]);
  if (span.step == 1) {
    const auto at = items.erase(items.begin() + span.start, items.begin() + span.start + span.count);
    if (is_slice) trace.budget.count_bytes(replacement.size() * sizeof(Value*));
    items.insert(at, replacement.begin(), replacement.end());
    return trace.none();
  }
  if (value != nullptr && std::ssize(replacement) != span.count) return nullptr;
  for (Py_ssize_t index = 0; index < span.count; ++index) {
    items[span.start + index * span.step] = value != nullptr ? replacement[index] : nullptr;
  }
  std::erase(items, nullptr);
  return trace.none();
}

Value* trace_append(const Invocation& call) {
  append(call.trace, require<List>(call[0]), call[1]);
  return call.trace.none();
}

// Without a maxlen, it doesn't matter what the deque holds.
Value* trace_deque_append(const Invocation& call) {
  return is_deque(call[0]) && is_none(get_field(call.trace, call[0], "maxlen"_py)) ? trace_append(call)
                                                                                   : nullptr;
}

// Returns the list itself if the datum says so, for `+=`.
Value* trace_extend(const Invocation& call) {
  auto* list = require<List>(call[0]);
  if (as<List>(call[1]) != nullptr || as<Tuple>(call[1]) != nullptr) {
    for (Value* item : collect(call.trace, call[1])) append(call.trace, list, item);
  } else {  // it may look at the list as it grows, or raise halfway
    Value* iterator = get_iter(call.trace, call[1]);
    while (Value* item = next(call.trace, iterator)) {
      if (std::ssize(list->items) >= call.trace.settings.limits.nodes)
        graph_break(Reason::Limit, "node_limit, by the length of an iterable");
      append(call.trace, list, item);
    }
  }
  return call.datum != 0 ? list : call.trace.none();
}

Value* trace_init(const Invocation& call) {
  writable(call).clear();
  return call.size() == 2 ? trace_extend(call) : call.trace.none();
}

Value* trace_insert(const Invocation& call) {
  const Py_ssize_t index = index_from(call.trace, call[1]);
  Values& items = writable(call);
  const Py_ssize_t size = std::ssize(items);
  items.insert(items.begin() + std::clamp<Py_ssize_t>(index < 0 ? index + size : index, 0, size), call[2]);
  return call.trace.none();
}

Value* trace_pop(const Invocation& call) {
  note_removal(call.trace, call[0]);
  const Py_ssize_t key = call.size() == 2 ? index_from(call.trace, call[1]) : -1;
  Values& items = writable(call);
  const std::size_t index = position(call.trace, key, items.size(),
                                     items.empty() ? "pop from empty list" : "pop index out of range");
  Value* item = items[index];
  items.erase(items.begin() + static_cast<Py_ssize_t>(index));
  return item;
}

Value* trace_reverse(const Invocation& call) {
  std::ranges::reverse(writable(call));
  return call.trace.none();
}

Value* trace_concatenate(const Invocation& call) {
  if (resolve(call[0])->kind != resolve(call[1])->kind || is_deque(call[1]))
    return not_implemented(call.trace);
  Values items = items_of(call.trace, call[0]);
  const Values& more = items_of(call.trace, call[1]);
  if (is_exact_tuple(call[1]) && items.empty()) return call[1];
  if (is_exact_tuple(call[0]) && more.empty()) return call[0];
  items.reserve(items.size() + more.size());
  items.insert(items.end(), more.begin(), more.end());
  return like(call.trace, call[0], std::move(items));
}

Value* trace_repeat(const Invocation& call) {
  if (!is_index(call.trace, call[1])) return not_implemented(call.trace);
  const Py_ssize_t times = index_from(call.trace, call[1]);
  if (times == 1 && is_exact_tuple(call[0])) return call[0];
  const Values& once = items_of(call.trace, call[0]);
  if (!once.empty() && times > call.trace.settings.limits.nodes / std::ssize(once))
    unsupported("a very long repetition");
  Values items;
  for (Py_ssize_t round = 0; round < times && !once.empty(); ++round)
    items.insert(items.end(), once.begin(), once.end());
  return like(call.trace, call[0], std::move(items));
}

Value* trace_tuple(const Invocation& call) {
  return is_exact_tuple(call[0]) ? call[0] : call.trace.tuple(collect(call.trace, call[0]));
}

Value* trace_slice(const Invocation& call) {
  Value* none = call.trace.none();
  if (call.size() == 1) return make_slice(call.trace, none, call[0], none);
  return make_slice(call.trace, call[0], call[1], call.size() == 3 ? call[2] : none);
}

// The stand-in for deque fills what this makes.
Value* trace_empty_deque(const Invocation& call) {
  PyTypeObject* type = global_type<"collections", "deque">();
  auto* deque = call.trace.make<List>(type);
  deque->attributes().recipe = {Ref::create(type), {{call.trace.tuple({}), call[0]}}};
  set_field(call.trace, deque, "maxlen"_py, call[0]);
  return deque;
}

// Plain data is compared at once. Numbers that vary are left to the stand-ins, which guard only the outcome.
Value* trace_comparison(const Invocation& call) {
  const auto holds_variable = [&](Value* value) {
    return is_variable(value) ||
           (as<Tuple>(value) != nullptr && std::ranges::any_of(items_of(call.trace, value), is_variable));
  };
  const bool is_of_slice = PyDescr_TYPE(call.callee) == &PySlice_Type;
  return !is_of_slice && std::ranges::any_of(call.args.positional, holds_variable) ? nullptr
                                                                                   : trace_pure(call);
}

// (list, item) -> whether the item is in it; None if an object's own __eq__ would be asked.
Ref has_plain_item(Positional args) {
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(args[0]); ++index) {
    const Ref item = Ref::create(PyList_GET_ITEM(args[0], index));
    if (!is_constant_type(Py_TYPE(item.get()))) return none();
    if (check(PyObject_RichCompareBool(item, args[1], Py_EQ)) != 0) return make_bool(true);
  }
  return make_bool(false);
}

// Searching an outside list on each call spares a guard for each of its items.
Value* trace_list_contains(const Invocation& call) {
  Value* list = resolve(call[0]);
  if (as_unread_list(list) == nullptr || list->is_written || as<Constant>(call[1]) == nullptr)
    return trace_comparison(call);
  Value* answer =
      call.trace.read_call(native_function<has_plain_item, 2>("has_plain_item"), {list, resolve(call[1])});
  return answer == nullptr || is_none(answer) ? trace_comparison(call) : answer;
}

const BuiltinTable sequences_table = {
    {"builtins", "list.__len__ tuple.__len__", trace_length, 1, 1},
    {"collections", "deque.__len__", trace_length, 1, 1},
    {"builtins", "list.__getitem__ tuple.__getitem__", trace_get_item, 2, 2},
    {"collections", "deque.__getitem__", trace_get_item, 2, 2},
    {"builtins", "list.__setitem__", trace_set_item, 3, 3},
    {"collections", "deque.__setitem__", trace_set_item, 3, 3},
    {"builtins", "list.__delitem__", trace_set_item, 2, 2},
    {"collections", "deque.__delitem__", trace_set_item, 2, 2},
    {"collections", "deque.reverse", trace_reverse, 1, 1},
    {"builtins", "list.append", trace_append, 2, 2},
    {"collections", "deque.append", trace_deque_append, 2, 2},
    {"builtins", "list.extend", trace_extend, 2, 2, 0},
    {"builtins", "list.__iadd__", trace_extend, 2, 2, 1},
    {"builtins", "list.__init__", trace_init, 1, 2},
    {"builtins", "list.clear", trace_init, 1, 1},
    {"collections", "deque.clear", trace_init, 1, 1},
    {"builtins", "list.insert", trace_insert, 3, 3},
    {"builtins", "list.pop", trace_pop, 1, 2},
    {"builtins", "list.reverse", trace_reverse, 1, 1},
    {"builtins", "list.copy",
     [](const Invocation& call) { return like(call.trace, call[0], items_of(call.trace, call[0])); }, 1, 1},
    {"builtins", "list.__add__ tuple.__add__", trace_concatenate, 2, 2},
    {"builtins", "list.__mul__ list.__rmul__ tuple.__mul__ tuple.__rmul__", trace_repeat, 2, 2},
    {"builtins", "list.__contains__", trace_list_contains, 2, 2},
    {"builtins", "tuple", trace_tuple, 1, 1},
    {"builtins", "slice", trace_slice, 1, 3},
    {package::kIntrinsics, "empty_deque", trace_empty_deque, 1, 1},
    {"builtins",
     "tuple.__eq__ tuple.__ne__ tuple.__lt__ tuple.__le__ tuple.__gt__ tuple.__ge__ tuple.__contains__ "
     "tuple.index "
     "tuple.count list.__eq__ list.__ne__ slice.indices slice.__eq__ slice.__ne__",
     trace_comparison},
};

}  // namespace
}  // namespace torchtrace
