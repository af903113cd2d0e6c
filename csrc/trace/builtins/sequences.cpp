// Methods of tuple, list and deque that touch their storage. Those that compare items are stand-ins.
#include <algorithm>

#include "python/native_function.h"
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

std::size_t position(Trace& trace, Value* key, std::size_t size, const std::string& error) {
  const Py_ssize_t index = index_from(trace, key);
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

Value* trace_length(const Invocation& call) {
  Value* sequence = resolve(call[0]);
  return call.trace.integer(is_untouched_outside(sequence) ? call.trace.guard_length(sequence)
                                                           : std::ssize(items_of(call.trace, sequence)));
}

Value* trace_get_item(const Invocation& call) {
  Trace& trace = call.trace;
  Value* sequence = resolve(call[0]);
  if (is_untouched_outside(sequence) && is_variable(call[1])) {
    if (Value* item = trace.read_call(call.callee, {sequence, call[1]})) return as_variable(item);
  }
  const Values& items = items_of(trace, sequence);
  if (is_index(trace, call[1])) {
    return items[position(trace, call[1], items.size(),
                          type_name(PyDescr_TYPE(call.callee)) + " index out of range")];
  }
  if (type_of(call[1]) != &PySlice_Type) return nullptr;
  const Span span = span_of(trace, call[1], items.size());
  if (sequence->type == &PyTuple_Type && span.step == 1 && span.count == std::ssize(items)) return sequence;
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
  Values& items = writable(call);
  Span span = {.count = 1};
  if (is_slice) {
    span = span_of(trace, call[1], items.size());
  } else {
    span.start =
        static_cast<Py_ssize_t>(position(trace, call[1], items.size(), "list assignment index out of range"));
  }
  if (span.step == 1) {
    const auto at = items.erase(items.begin() + span.start, items.begin() + span.start + span.count);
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
  append(require<List>(call[0]), call[1]);
  return call.trace.none();
}

// Returns the list itself if the datum says so, for `+=`.
Value* trace_extend(const Invocation& call) {
  auto* list = require<List>(call[0]);
  if (as<Generator>(call[1]) != nullptr) {  // it may look at the list as it grows
    while (Value* item = next(call.trace, call[1])) append(list, item);
  } else {
    for (Value* item : collect(call.trace, call[1])) append(list, item);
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
  Values& items = writable(call);
  Value* key = call.size() == 2 ? call[1] : call.trace.integer(-1);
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
  if (resolve(call[0])->kind != resolve(call[1])->kind) return not_implemented(call.trace);
  Values items = items_of(call.trace, call[0]);
  std::ranges::copy(items_of(call.trace, call[1]), std::back_inserter(items));
  return like(call.trace, call[0], std::move(items));
}

Value* trace_repeat(const Invocation& call) {
  if (!is_index(call.trace, call[1])) return not_implemented(call.trace);
  const Py_ssize_t times = index_from(call.trace, call[1]);
  const Values& once = items_of(call.trace, call[0]);
  if (!once.empty() && times > call.trace.settings.limits.nodes / std::ssize(once))
    unsupported("a very long repetition");
  Values items;
  for (Py_ssize_t round = 0; round < times && !once.empty(); ++round)
    items.insert(items.end(), once.begin(), once.end());
  return like(call.trace, call[0], std::move(items));
}

Value* trace_tuple(const Invocation& call) {
  return type_of(call[0]) == &PyTuple_Type ? call[0] : call.trace.tuple(collect(call.trace, call[0]));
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

const BuiltinTable table = {
    {"builtins", "list.__len__ tuple.__len__", trace_length, 1, 1},
    {"collections", "deque.__len__", trace_length, 1, 1},
    {"builtins", "list.__getitem__ tuple.__getitem__", trace_get_item, 2, 2},
    {"collections", "deque.__getitem__", trace_get_item, 2, 2},
    {"builtins", "list.__setitem__", trace_set_item, 3, 3},
    {"collections", "deque.__setitem__", trace_set_item, 3, 3},
    {"builtins", "list.__delitem__", trace_set_item, 2, 2},
    {"builtins", "list.append", trace_append, 2, 2},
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
    {"builtins", "tuple", trace_tuple, 1, 1},
    {"builtins", "slice", trace_slice, 1, 3},
    {"torchtrace._standins.intrinsics", "empty_deque", trace_empty_deque, 1, 1},
    {"builtins",
     "tuple.__eq__ tuple.__ne__ tuple.__lt__ tuple.__le__ tuple.__gt__ tuple.__ge__ tuple.__contains__ "
     "tuple.index "
     "tuple.count list.__eq__ list.__ne__ list.__contains__ slice.indices slice.__eq__ slice.__ne__",
     trace_comparison},
};

}  // namespace
}  // namespace torchtrace
