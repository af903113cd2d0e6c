// An object is made in two steps, empty and then filled, so that cycles need no care. Only what can't be
// changed afterwards, such as a tuple, needs its parts first.
#include "rewrite/rebuild.h"

#include <algorithm>
#include <set>

#include "python/frame_hook.h"
#include "python/introspection.h"
#include "python/native_function.h"
#include "rewrite/list_edits.h"
#include "rewrite/runtime.h"
#include "trace/effects/deferred.h"
#include "trace/effects/states.h"
#include "trace/protocols/keys.h"
#include "trace/rules.h"

namespace torchtrace {
namespace {

using Kind = Value::Kind;

// The rewritten code is bounded in proportion to the graph.
constexpr long long kLoadsPerNode = 2;

[[noreturn]] void cannot_rebuild(const Value* value) {
  std::string what = value->type == &PyTraceBack_Type ? "a raised exception" : "a " + type_name(value->type);
  if (value->is_hollow) what = "the class " + type_name(as_type(value->real));
  if (value->type == &PyGen_Type)
    what += " of " + str_of(static_cast<const Generator*>(value)->frame->code->object->co_qualname);
  throw CannotRebuild{value->birth, what};
}

const Recipe* recipe_of(const Value* value) {
  const Attributes* attributes = value->attributes_or_null.get();
  return attributes != nullptr && attributes->recipe.function ? &attributes->recipe : nullptr;
}

bool is_new_iterator(const Value* value) { return value->kind == Kind::Iterator && !value->is_outside(); }

// Such as the closure that models an operator.itemgetter.
bool is_stand_in(const Value* value) {
  return value->type == &PyFunction_Type &&
         owner_of(decode(PyFunction_GET_CODE(value->real.get()))) == Owner::StandIn;
}

template <typename Id>
int position_in(std::vector<Id>& ids, std::unordered_map<Id, int>& positions, Id id) {
  const auto [entry, is_new] = positions.try_emplace(id, static_cast<int>(ids.size()));
  if (is_new) ids.push_back(id);
  return entry->second;
}

// A frame at the call site's line, which makes the call that it is given as (function, args, kwargs).
Ref frame_like(const CallSite& site) {
  CodeWriter writer(*site.code);
  writer.set_position(site.position);
  const int call = writer.add_local(".call");
  writer.emit(Op::StoreLocal, call);
  for (int part = 0; part < 3; ++part) {
    writer.emit(Op::LoadLocal, call);
    writer.emit(Op::LoadConst, 0, make_int(part));
    writer.emit(Op::GetItem);
    if (part == 0) writer.prepare_call();
  }
  writer.emit(Op::CallUnpacked, 1);
  writer.emit(Op::Return);
  return runtime::callable_for(writer.finish(), site.globals);
}

}  // namespace

Rebuilder::Rebuilder(Trace& trace, CodeWriter& writer, int inputs, int outputs)
    : trace_(trace), writer_(writer), inputs_(inputs), outputs_(outputs) {
  for (const SourceId input : trace.recording.inputs) {
    source_positions_[input] = static_cast<int>(sources_.size());
    sources_.push_back(input);
  }
  for (const auto& value : trace.values()) {
    const Attributes* attributes = value->attributes_or_null.get();
    if (attributes != nullptr && attributes->dict != nullptr && !value->is_outside())
      dict_owners_[attributes->dict] = value.get();
  }
  if (trace.unfinished_generator != nullptr) cannot_rebuild(trace.unfinished_generator);
}

void Rebuilder::load_indexed(int local, int index) {
  writer_.emit(Op::LoadLocal, local);
  writer_.emit(Op::LoadConst, 0, make_int(index));
  writer_.emit(Op::GetItem);
}

void Rebuilder::remember(Value* value) {
  const int local = locals_[value] = writer_.add_local(".object" + std::to_string(locals_.size()));
  writer_.emit(Op::Copy, 1);
  writer_.emit(Op::StoreLocal, local);
}

void Rebuilder::load(Value* value) {
  const long long limit = trace_.settings.limits.nodes;
  if (++load_count_ / kLoadsPerNode > std::max(limit, Limits().nodes))
    graph_break(Reason::Limit,
                "node_limit (" + std::to_string(limit) + "), by the objects that outlive the trace");
  if (value->is_hollow) cannot_rebuild(value);
  if (const auto made = locals_.find(value); made != locals_.end()) {
    writer_.emit(Op::LoadLocal, made->second);
  } else if (value->is_outside()) {
    load_indexed(inputs_, position_in(sources_, source_positions_, value->source));
  } else if (value->kind == Kind::Constant) {
    writer_.emit(Op::LoadConst, 0, value->real);
  } else {
    if (is_stack_low()) cannot_rebuild(value);
    create(value);
  }
}

void Rebuilder::load_all(const Values& values) {
  for (Value* value : values) load(value);
}

void Rebuilder::begin_call(PyObject* function) {
  writer_.emit(Op::LoadConst, 0, function);
  writer_.prepare_call();
}

void Rebuilder::call(const Recipe& recipe) {
  begin_call(recipe.function);
  load_all(recipe.args.positional);
  std::vector<Ref> names;
  for (const auto& [name, value] : recipe.args.keywords) {
    names.push_back(Ref::create(name));
    load(value);
  }
  writer_.emit(Op::Call, static_cast<int>(recipe.args.positional.size() + names.size()),
               names.empty() ? Ref() : torchtrace::make_tuple(names));
}

void Rebuilder::create(Value* value) {
  const Recipe* recipe = recipe_of(value);
  if (const auto owner = dict_owners_.find(value); owner != dict_owners_.end()) {
    call({Ref::create(find_in_mro(&PyBaseObject_Type, "__getattribute__"_py)),
          {{owner->second, trace_.known("__dict__"_py)}}});
    return remember(value);  // its owner fills it
  }
  switch (value->kind) {
    case Kind::Tensor:
      load_indexed(outputs_, position_in(nodes_, node_positions_, static_cast<Tensor*>(value)->node));
      if (!value->attributes_or_null) return;
      break;
    case Kind::Late:
      if (static_cast<Late*>(value)->node < 0) throw CannotRebuild{value->birth, "the result of data_ptr()"};
      return load_indexed(outputs_, position_in(nodes_, node_positions_, static_cast<Late*>(value)->node));
    case Kind::Tuple: create_tuple(static_cast<Tuple*>(value)); break;
    case Kind::Method: {
      const auto* method = static_cast<Method*>(value);
      const Ref binder =
          Ref::create(value->type == &PyMethod_Type ? as_object(value->type)
                                                    : find_in_mro(method->function->type, "__get__"_py));
      const bool is_for_class = method->function->type == &PyClassMethodDescr_Type;
      Values operands = {method->function, method->self};
      if (is_for_class) {
        operands.insert(operands.begin() + 1, trace_.none());
      } else if (method->function->type == &PyMethodDescr_Type) {
        // Some C methods, such as those of re.Pattern, crash CPython when they are bound without a class.
        operands.push_back(trace_.known(as_object(method->self->type)));
      }
      call({binder, {std::move(operands)}});
      break;
    }
    case Kind::Set: create_set(static_cast<Set*>(value)); break;
    default:
      if (is_stand_in(value)) cannot_rebuild(value);
      if (is_pending_text(value)) prepare_text(value, recipe->args);
      if (value->type == &PyList_Type || (value->type == &PyDict_Type && recipe == nullptr)) {
        writer_.emit(value->kind == Kind::List ? Op::BuildList : Op::BuildDict, 0);
      } else if (recipe != nullptr) {
        call(*recipe);
      } else {
        cannot_rebuild(value);
      }
  }
  remember(value);
  unfilled_.push_back(value);
}

void Rebuilder::create_tuple(Tuple* tuple) {
  const Recipe* recipe = recipe_of(tuple);
  const bool is_exact = tuple->type == &PyTuple_Type;
  if (!is_exact) begin_call(recipe != nullptr ? recipe->function.get() : as_object(tuple->type));
  if (!is_exact && recipe != nullptr) load_all(recipe->args.positional);
  load_all(tuple->items);
  writer_.emit(Op::BuildTuple, static_cast<int>(tuple->items.size()));
  if (!is_exact) writer_.emit(Op::Call, recipe != nullptr ? 2 : 1);
}

void Rebuilder::create_set(Set* set) {
  // Where a break is not allowed, an order that Python doesn't promise is not worth an error.
  if (trace_.settings.may_break && !keeps_order_when_refilled(set->keys)) cannot_rebuild(set);
  if (set->type == &PySet_Type) return call({Ref::create(set->type)});
  if (set->type != &PyFrozenSet_Type || has_proxy(set->keys)) cannot_rebuild(set);
  call({Ref::create(set->type), {{trace_.tuple(items_of(trace_, set))}}});
}

void Rebuilder::create_iterator(Iterator* iterator) {
  // Only the real iterator would notice what happens to its set or deque, or wait at the end of a list that
  // shrank.
  const bool is_past_end = iterator->container->kind == Kind::List &&
                           iterator->position > std::ssize(static_cast<List*>(iterator->container)->items);
  if (!iterator->is_exhausted && (iterator->original != nullptr || is_past_end)) cannot_rebuild(iterator);
  Value* iterable = iterator->is_exhausted ? trace_.tuple({}) : iterator->container;
  begin_call(runtime::advanced());
  if (const Dict* dict = iterable->kind == Kind::Dict ? static_cast<Dict*>(iterable) : nullptr) {
    if (dict->key_changes != iterator->key_changes) cannot_rebuild(iterator);
    PyTypeObject* base = PyType_IsSubtype(dict->type, &PyODict_Type) != 0 ? &PyODict_Type : &PyDict_Type;
    PyObject* view = iterator->over == Iterator::Over::Keys ? "keys"_py : "values"_py;
    call({Ref::create(find_in_mro(base, iterator->over == Iterator::Over::Items ? "items"_py : view)),
          {{iterable}}});
  } else {
    load(iterable);
  }
  writer_.emit(Op::LoadConst, 0, make_int(iterator->yielded));
  writer_.emit(Op::Call, 2);
  remember(iterator);
}

void Rebuilder::create_stand_in(Generator* generator) {
  const Values inner = inner_iterators(generator);
  const Ref keywords = make_tuple({Ref::create(generator->type == &PyZip_Type ? "strict"_py : "start"_py)});
  begin_call(as_object(generator->type));
  for (Value* iterator : inner) load_result(iterator);
  load(generator->frame->locals[1]);
  writer_.emit(Op::Call, static_cast<int>(inner.size()) + 1, keywords);
  remember(generator);
}

void Rebuilder::fill_dict(Value* owner, Dict* dict, PyObject* filler) {
  Values args = {owner};
  for (const auto [key, value] : entries_of(trace_, dict)) args.insert(args.end(), {key, value});
  if (args.size() == 1) return;
  call({Ref::create(filler), {std::move(args)}});
  writer_.emit(Op::PopTop);
}

void Rebuilder::fill(Value* value) {
  if (value->kind == Kind::Dict || value->type == &PySet_Type) unkeyed_.push_back(value);
  if (value->kind == Kind::List && !static_cast<List*>(value)->items.empty()) {
    call({Ref::create(runtime::append_items()), Args{static_cast<List*>(value)->items}.with_first(value)});
    writer_.emit(Op::PopTop);
  }
  const Attributes* attributes = value->attributes_or_null.get();
  if (attributes == nullptr) return;
  if (attributes->dict != nullptr) fill_dict(value, attributes->dict, runtime::fill_attributes());
  for (const auto& [descriptor, field] : attributes->fields) {
    if (field == nullptr) continue;
    if (!is_writable(
            descriptor)) {  // the recipe has given it, though a dict such as a partial's is still empty
      if (field->kind == Kind::Dict && recipe_of(field) != nullptr) {
        load(field);
        writer_.emit(Op::PopTop);
      }
      continue;
    }
    call({Ref::create(find_in_mro(Py_TYPE(descriptor), "__set__"_py)),
          {{trace_.known(descriptor), value, field}}});
    writer_.emit(Op::PopTop);
  }
}

void Rebuilder::fill_objects() {
  while (!unfilled_.empty()) {
    for (Value* value : std::exchange(unfilled_, {})) fill(value);
  }
}

// A key's __hash__ may read its attributes, so keys are filled before their dict or set is.
void Rebuilder::fill_keyed(Value* container) {
  Values keys;
  if (container->kind == Kind::Set) keys = items_of(trace_, static_cast<Set*>(container));
  if (container->kind == Kind::Dict)
    std::ranges::transform(entries_of(trace_, static_cast<Dict*>(container)), std::back_inserter(keys),
                           &Dict::Entry::key);
  for (Value* key : keys) {
    if (key->is_outside() || key->kind == Kind::Constant) continue;
    load(key);
    writer_.emit(Op::PopTop);
  }
  fill_objects();
  if (container->kind == Kind::Dict)
    return fill_dict(container, static_cast<Dict*>(container), runtime::fill_dict());
  call({Ref::create(find_in_mro(&PySet_Type, "update"_py)), {{container, trace_.tuple(std::move(keys))}}});
  writer_.emit(Op::PopTop);
}

void Rebuilder::fill_pending() {
  for (fill_objects(); !unkeyed_.empty(); fill_objects()) {
    for (Value* container : std::exchange(unkeyed_, {})) fill_keyed(container);
  }
}

void Rebuilder::prepare(Value* value) {
  if (value->is_outside() || value->kind == Kind::Constant) return;
  if (value->kind == Kind::Tensor && !value->attributes_or_null) {  // the graph makes all there is to it
    position_in(nodes_, node_positions_, static_cast<Tensor*>(value)->node);
    return;
  }
  load(value);
  writer_.emit(Op::PopTop);
  fill_pending();
}

// What else is unfilled has to wait, since it may hold the object that is being made. Nothing holds these.
void Rebuilder::prepare_text(const Value* text, const Args& args) {
  if (overwritten_ && trace_.settings.may_break && is_beside_other_threads(trace_))
    throw CannotRebuild{text->birth,
                        "text that shows a tensor, beside an update that other threads may make too"};
  Values unfilled = std::exchange(unfilled_, {});
  Values unkeyed = std::exchange(unkeyed_, {});
  for (Value* value : args.positional) prepare(value);
  for (const auto& keyword : args.keywords) prepare(keyword.second);
  unfilled_ = std::move(unfilled);
  unkeyed_ = std::move(unkeyed);
}

std::vector<Effect> Rebuilder::gather_effects() {
  std::vector<Effect> effects;
  if (trace_.recording.tensor_operations == 0) {
    for (const Recipe& change : trace_.recording.mode_changes) effects.push_back({change});
  }
  std::unordered_map<const List*, Values> states;
  const auto update = [&](List* list, Values items, bool is_loaded) {
    if (!is_loaded) items.insert(items.begin(), list->original.begin(), list->original.end());
    Values& state = states.try_emplace(list, list->original).first->second;
    std::ranges::move(edits_of(trace_, list, state, items), std::back_inserter(effects));
    state = std::move(items);
  };
  for (const Effect& effect : trace_.journal.effects)
    effect.list != nullptr ? update(effect.list, effect.items, effect.is_list_loaded)
                           : effects.push_back(effect);
  for (List* list : trace_.journal.written_lists) {
    if (list->is_written) update(list, list->items, list->is_loaded);
  }
  if (Value* handled = trace_.handled_exceptions.front(); handled != trace_.initially_handled) {
    effects.push_back({{Ref::create(runtime::set_handled()), {{handled}}}});
  }
  return effects;
}

// This code is the outermost caller. Each further one gets a frame, for the sake of log records and warnings.
void Rebuilder::call_from(const Effect& effect) {
  if (!effect.callers.empty()) writer_.set_position(effect.callers.front().position);
  Recipe recipe = effect.call;
  if (effect.modes_on_failure)
    recipe.function = runtime::restoring(*effect.modes_on_failure, recipe.function);
  if (effect.callers.size() <= 1) return call(recipe);
  Dict* keywords = make_dict(trace_);
  for (const auto& [name, value] : effect.call.args.keywords)
    dict_set(trace_, keywords, trace_.known(name), value);
  Value* inner =
      trace_.tuple({trace_.constant(recipe.function), trace_.tuple(effect.call.args.positional), keywords});
  for (auto site = effect.callers.rbegin(); site + 2 != effect.callers.rend(); ++site) {
    inner = trace_.tuple({trace_.constant(frame_like(*site)), trace_.tuple({inner}), make_dict(trace_)});
  }
  prepare(inner);
  call({frame_like(effect.callers[1]), {{inner}}});
}

// if begin(): overwritten = (what each place holds, ...)
void Rebuilder::begin_updates(PyObject* begin) {
  writer_.set_keeps_gil(true);
  overwritten_ = writer_.add_local(".overwritten");
  const Label done = writer_.new_label();
  writer_.emit(Op::LoadConst, 0, Py_None);
  call({Ref::create(begin)});
  writer_.emit_jump(Op::JumpIfFalse, done);
  std::set<std::pair<Value*, PyObject*>> seen;
  for (const auto& [fetch, operands] : trace_.updates.overwritten) {
    if (!seen.emplace(operands.front(), operands.back()->real).second) continue;
    call({Ref::create(fetch), {operands}});
  }
  writer_.emit(Op::BuildTuple, static_cast<int>(seen.size()) + 1);
  writer_.bind(done);
  writer_.emit(Op::StoreLocal, *overwritten_);
}

void Rebuilder::end_updates(PyObject* end) {
  call({Ref::create(end)});
  writer_.emit(Op::PopTop);
  writer_.set_keeps_gil(false);
}

void Rebuilder::apply_effects(const Values& values) {
  const std::vector<Effect> effects = gather_effects();
  for (const Effect& effect : effects) {
    for (Value* value : effect.call.args.positional) prepare(value);
    for (const auto& keyword : effect.call.args.keywords) prepare(keyword.second);
  }
  // An iterator must find its container in its final state, so it is made last, and can't be inside anything.
  for (Value* value : values) prepare_result(value);
  for (const Effect& effect : effects) {
    call_from(effect);
    writer_.emit(Op::PopTop);
  }
}

void Rebuilder::prepare_result(Value* value) {
  const Values inner = inner_iterators(value);
  for (Value* iterator : inner) prepare_result(iterator);
  if (inner.empty()) prepare(is_new_iterator(value) ? static_cast<Iterator*>(value)->container : value);
}

void Rebuilder::load_result(Value* value) {
  if (!inner_iterators(value).empty() && !locals_.contains(value))
    return create_stand_in(static_cast<Generator*>(value));
  if (is_new_iterator(value) && !locals_.contains(value))
    return create_iterator(static_cast<Iterator*>(value));
  load(value);
}

void Rebuilder::forget() {
  std::vector<int> locals = {inputs_, outputs_};
  if (overwritten_) locals.push_back(*overwritten_);
  for (const auto& entry : locals_) locals.push_back(entry.second);
  std::ranges::sort(locals);
  for (const int local : locals) writer_.emit(Op::DeleteLocal, local);
}

}  // namespace torchtrace
