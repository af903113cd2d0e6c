// Objects written in C that wrap another callable.
#include <algorithm>
#include <ranges>

#include "python/introspection.h"
#include "python/native_function.h"
#include "python/package.h"
#include "trace/builtins/builtin.h"

namespace torchtrace {
namespace {

constexpr int kMostArguments = 255;

Value* trace_partial(const Invocation& call) {
  Trace& trace = call.trace;
  if (type_of(call[0]) == as_type(call.callee)) return nullptr;  // CPython flattens these; see the stand-in
  Value* partial = make_object(trace, as_type(call.callee), call.callee, {call.args.positional});
  Dict* keywords = make_dict(trace);
  keywords->attributes().recipe = {Ref::create(global<"builtins", "getattr">()),
                                   {{partial, trace.known("keywords"_py)}}};
  for (const auto& [name, value] : call.args.keywords) dict_set(trace, keywords, trace.known(name), value);
  set_field(trace, partial, "func"_py, call[0]);
  set_field(trace, partial, "args"_py, trace.tuple(call.args.without_first().positional));
  set_field(trace, partial, "keywords"_py, keywords);
  return partial;
}

Value* trace_call_partial(const Invocation& call) {
  Trace& trace = call.trace;
  Args args = {items_of(trace, get_field(trace, call[0], "args"_py))};
  const Ref placeholder = optional_attribute(global<"functools">(), "Placeholder");
  if (placeholder && std::ranges::count(args.positional, Py_TYPE(placeholder.get()), &Value::type) > 0)
    return nullptr;
  std::ranges::copy(call.args.without_first().positional, std::back_inserter(args.positional));
  args.keywords = keywords_from(trace, require<Dict>(get_field(trace, call[0], "keywords"_py)));
  for (const auto& keyword : call.args.keywords) {
    const auto given = std::ranges::find(args.keywords, keyword.first, &std::pair<PyObject*, Value*>::first);
    if (given != args.keywords.end()) {
      *given = keyword;
    } else {
      args.keywords.push_back(keyword);
    }
  }
  return torchtrace::call(trace, get_field(trace, call[0], "func"_py), args, call.is_direct);
}

Value* trace_call_optimized(const Invocation& call) {
  Trace& trace = call.trace;
  Value* own_options = get_field(trace, call[0], "_options"_py);
  const Values question = {trace.known(trace.settings.options), own_options,
                           trace.boolean(trace.settings.is_export)};
  if (!is_true(trace, call_stand_in(trace, "serves_for", question))) graph_break(Reason::OwnOptions);
  if (PyObject* real = resolve(call[0])->real)
    call_python(package::forget_unused(), attribute(real, "_owner"));
  Args args = call.args.without_first();
  const Values& prefix = items_of(trace, get_field(trace, call[0], "_args"_py));
  args.positional.insert(args.positional.begin(), prefix.begin(), prefix.end());
  return torchtrace::call(trace, get_field(trace, call[0], "_func"_py), args, call.is_direct);
}

Value* trace_call_self(const Invocation& call) {
  return torchtrace::call(call.trace, call[0], call.args.without_first(), call.is_direct);
}

Value* trace_call_wrapped(const Invocation& call) {
  return torchtrace::call(call.trace, get_field(call.trace, call[0], "__func__"_py),
                          call.args.without_first(), call.is_direct);
}

// The key under which lru_cache files a call. `values` ends with those of the keywords.
Ref cache_key(PyObject* marker, Positional names, Positional values) {
  if (names.empty() && values.size() == 1 &&
      (PyLong_CheckExact(values[0]) || PyUnicode_CheckExact(values[0]))) {
    return Ref::create(values[0]);
  }
  std::vector<Ref> parts;
  for (PyObject* value : values.first(values.size() - names.size())) parts.push_back(Ref::create(value));
  if (!names.empty()) parts.push_back(Ref::create(marker));
  for (std::size_t index = 0; index < names.size(); ++index) {
    parts.push_back(Ref::create(names[index]));
    parts.push_back(Ref::create(values.last(names.size())[index]));
  }
  return torchtrace::make_tuple(parts);
}

// call_memoized(wrapper, keyword names, *values)
Ref call_memoized(Positional args) {
  const auto names = tuple_items(args[1]);
  return steal_or_throw(PyObject_Vectorcall(args[0], args.data() + 2, args.size() - 2 - names.size(),
                                            names.empty() ? nullptr : args[1]));
}

// The same, but it raises rather than run the wrapped function.
Ref memoized(Positional args) {
  // The wrapper's last referents are its cache, the marker that precedes keywords, two types and its
  // __dict__.
  const auto parts = referents(args[0]) | std::views::reverse;
  const auto marker =
      std::ranges::find(parts, &PyBaseObject_Type, [](PyObject* part) { return Py_TYPE(part); });
  const auto cache =
      std::ranges::find(marker, parts.end(), &PyDict_Type, [](PyObject* part) { return Py_TYPE(part); });
  if (cache == parts.end() ||
      check(PyDict_Contains(*cache, cache_key(*marker, tuple_items(args[1]), args.subspan(2)))) == 0) {
    throw_python(PyExc_KeyError, "not in the cache");
  }
  return call_memoized(args);
}

// The real object doesn't have the trace's changes yet.
bool may_have_new_hash(Trace& trace, Value* key) {
  key = resolve(key);
  const Dict* dict = key->attributes_or_null ? key->attributes().dict : nullptr;
  return (key->is_written || (dict != nullptr && dict->is_written)) &&
         type_of(type_attribute(trace, key->type, "__hash__"_py)) == &PyFunction_Type;
}

// The guards make each distinct call once, but the cache evicts by order of use. So a call that is repeated
// after another of the same function is made again.
void keep_order_of_use(Trace& trace, SourceId call) {
  const Source source = trace.guards[call].source;
  for (SourceId id = trace.guards.size() - 1; id > call; --id) {
    const Source& later = trace.guards[id].source;
    if (later.kind != Source::Kind::Call || later.base != source.base ||
        later.operands[0] != source.operands[0])
      continue;
    if (later.operands != source.operands) trace.read(source);
    return;
  }
}

// A result that lru_cache holds is outside state like any other.
Value* trace_lru_cache(const Invocation& call) {
  Trace& trace = call.trace;
  std::vector<Ref> names;
  Values operands = call.args.positional;
  for (const auto& [name, value] : call.args.keywords) {
    names.push_back(Ref::create(name));
    operands.push_back(value);
  }
  operands.insert(operands.begin() + 1, trace.known(torchtrace::make_tuple(names)));
  std::vector<PyObject*> real;
  for (Value*& operand : operands) {
    if (!Trace::has_source(operand)) {
      const Ref plain = to_plain(trace, operand);
      operand = plain ? trace.known(plain) : with_source(trace, operand);
      if (operand == nullptr) return nullptr;
    }
    if (may_have_new_hash(trace, operand)) return nullptr;
    real.push_back(operand->real);
  }
  // The function runs once in a process, so when a break is not allowed it is run ahead of the graph.
  if (!trace.settings.may_break) {
    try {
      call_memoized(real);
    } catch (const PythonError& error) {
      raise(trace, error);
    }
  }
  Value* result = trace.read_call(native_function<memoized, 2>("memoized"), operands);
  if (result == nullptr) graph_break(Reason::FirstUse, "a call that lru_cache has not seen");
  keep_order_of_use(trace, result->source);
  return result;
}

// itemgetter, attrgetter and methodcaller only keep their arguments, of which `datum` must be names.
Value* trace_getter(const Invocation& call) {
  const auto names = call.args.positional | std::views::take(call.datum);
  if (!std::ranges::all_of(names, [](Value* name) { return type_of(name) == &PyUnicode_Type; }))
    return nullptr;
  return make_object(call.trace, as_type(call.callee), call.callee, call.args);
}

Value* trace_made_from(const Invocation& call) {
  if (resolve(call[0])->is_outside()) return call.trace.none();
  const Args& args = resolve(call[0])->attributes().recipe.args;
  Dict* keywords = make_dict(call.trace);
  for (const auto& [name, value] : args.keywords)
    dict_set(call.trace, keywords, call.trace.known(name), value);
  return call.trace.tuple({call.trace.tuple(args.positional), keywords});
}

// pybind11's methods and static functions
Value* trace_instance_method_get(const Invocation& call) {
  Value* function = get_field(call.trace, call[0], "__func__"_py);
  return is_none(call[1]) ? function : make_method(call.trace, function, call[1]);
}

const BuiltinTable callables_table = {
    {"functools", "partial", trace_partial, 1},
    {"functools", "partial.__call__", trace_call_partial, 1},
    {"torchtrace._C", "Optimized.__call__", trace_call_optimized, 1},
    {"torchtrace._C", "call_reaching",
     [](const Invocation& call) {
       return torchtrace::call(call.trace, call[2], call.args.without_first().without_first().without_first(),
                               call.is_direct);
     },
     3},
    // A graph that froze weights itself could use the stale copy before the effect is applied.
    {"torchtrace._C", "thaw",
     [](const Invocation& call) -> Value* {
       const Ref freezes = optional_attribute(call.trace.settings.options, "freezes_weights");
       if (freezes.get() == Py_True) return nullptr;
       call.trace.add_effect(call.callee, {call[0]});
       return call.trace.none();
     },
     1, 1},
    {"torchtrace._C", "is_traced", [](const Invocation& call) -> Value* { return call.trace.boolean(true); },
     0, 0},
    {"functools", "partial.__get__",
     [](const Invocation& call) -> Value* { return is_none(call[1]) ? call[0] : nullptr; }, 2, 3},
    {"types", "FunctionType.__call__ MethodType.__call__ BuiltinFunctionType.__call__", trace_call_self, 1},
    {"operator", "itemgetter", trace_getter, 1, kMostArguments, 0},
    {"operator", "attrgetter", trace_getter, 1, kMostArguments, kMostArguments},
    {"operator", "methodcaller", trace_getter, 1, Builtin::kAnyArguments, 1},
    {package::kIntrinsics, "made_from", trace_made_from, 1, 1},
    {"builtins", "staticmethod.__call__", trace_call_wrapped, 1},
    {"functools", "_lru_cache_wrapper.__call__", trace_lru_cache, 1},
    {package::kIntrinsics, "InstanceMethod.__get__", trace_instance_method_get, 2, 3},
    {"builtins", "callable",
     [](const Invocation& call) {
       return call.trace.boolean(type_attribute(call.trace, type_of(call[0]), "__call__"_py) != nullptr);
     },
     1, 1},
};

}  // namespace
}  // namespace torchtrace
