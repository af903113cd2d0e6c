// Methods of dict and OrderedDict that touch their storage, and their views. The rest are stand-ins.
#include "python/introspection.h"
#include "python/native_function.h"
#include "python/package.h"
#include "trace/builtins/builtin.h"

namespace torchtrace {
namespace {

using Over = Iterator::Over;

Dict* self_of(const Invocation& call) { return require<Dict>(call[0]); }

Value* trace_get_item(const Invocation& call) {
  if (Value* found = dict_get(call.trace, self_of(call), call[1])) return found;
  if (Value* made = call_special(call.trace, call[0], "__missing__"_py, {call[1]})) return made;
  raise(call.trace, PyExc_KeyError, Values{call[1]});
}

Value* trace_get(const Invocation& call) {
  if (Value* found = dict_get(call.trace, self_of(call), call[1])) return found;
  return call.size() == 3 ? call[2] : call.trace.none();
}

// Without a value, this is __delitem__.
Value* trace_set_item(const Invocation& call) {
  if (call.size() == 2 && dict_get(call.trace, self_of(call), call[1]) == nullptr)
    raise(call.trace, PyExc_KeyError, Values{call[1]});
  dict_set(call.trace, self_of(call), call[1], call.optional(2));
  return call.trace.none();
}

Value* trace_contains(const Invocation& call) {
  return call.trace.boolean(dict_get(call.trace, self_of(call), call[1]) != nullptr);
}

Value* trace_view(const Invocation& call) {
  constexpr std::array kTypes = {&PyDictKeys_Type, &PyDictValues_Type, &PyDictItems_Type};
  constexpr std::array kOrderedTypes = {&PyODictKeys_Type, &PyODictValues_Type, &PyODictItems_Type};
  const auto& types = PyDescr_TYPE(call.callee) == &PyODict_Type ? kOrderedTypes : kTypes;
  return make_object(call.trace, types[call.datum], call.callee, {{self_of(call)}});
}

Ref referent(Positional args) { return Ref::create(referents(args[0]).at(0)); }

// The mapping behind a view or a mappingproxy.
Value* underlying(Trace& trace, Value* view) {
  view = resolve(view);
  if (view->is_outside()) return trace.read_call(native_function<referent, 1>("referent"), {view});
  return view->attributes().recipe.args.positional[0];
}

Value* trace_view_iter(const Invocation& call) {
  return make_iterator(call.trace, require<Dict>(underlying(call.trace, call[0])),
                       static_cast<Over>(call.datum));
}

Value* trace_view_length(const Invocation& call) {
  return call.trace.integer(dict_size(call.trace, require<Dict>(underlying(call.trace, call[0]))));
}

Value* trace_proxy(const Invocation& call) {
  return as<Dict>(call[0]) != nullptr ? make_object(call.trace, &PyDictProxy_Type, call.callee, call.args)
                                      : nullptr;
}

const BuiltinTable dicts_table = {
    {"builtins", "dict.__getitem__", trace_get_item, 2, 2},
    {"builtins", "dict.get", trace_get, 2, 3},
    {"builtins", "dict.__contains__", trace_contains, 2, 2},
    {"builtins", "dict.__len__",
     [](const Invocation& call) { return call.trace.integer(dict_size(call.trace, self_of(call))); }, 1, 1},
    {package::kIntrinsics, "Dict.__setitem__ OrderedDict.__setitem__", trace_set_item, 3, 3},
    {package::kIntrinsics, "Dict.__delitem__ OrderedDict.__delitem__", trace_set_item, 2, 2},
    {package::kIntrinsics, "Dict.__iter__ OrderedDict.__iter__",
     [](const Invocation& call) -> Value* { return make_iterator(call.trace, self_of(call), Over::Keys); }, 1,
     1},
    {package::kIntrinsics, "Dict.keys OrderedDict.keys", trace_view, 1, 1, 0},
    {package::kIntrinsics, "Dict.values OrderedDict.values", trace_view, 1, 1, 1},
    {package::kIntrinsics, "Dict.items OrderedDict.items", trace_view, 1, 1, 2},
    {package::kIntrinsics, "Keys.__iter__ OrderedKeys.__iter__", trace_view_iter, 1, 1,
     static_cast<int>(Over::Keys)},
    {package::kIntrinsics, "Values.__iter__ OrderedValues.__iter__", trace_view_iter, 1, 1,
     static_cast<int>(Over::Values)},
    {package::kIntrinsics, "Items.__iter__ OrderedItems.__iter__", trace_view_iter, 1, 1,
     static_cast<int>(Over::Items)},
    {package::kIntrinsics, "Keys.__len__ Values.__len__ Items.__len__", trace_view_length, 1, 1},
    {"types", "MappingProxyType", trace_proxy, 1, 1},
    {package::kIntrinsics, "underlying",
     [](const Invocation& call) { return underlying(call.trace, call[0]); }, 1, 1},
};

}  // namespace
}  // namespace torchtrace
