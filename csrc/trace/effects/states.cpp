#include "trace/effects/states.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "guards/explain.h"
#include "python/introspection.h"
#include "trace/protocols/protocols.h"

namespace torchtrace {
namespace {

using Kind = Value::Kind;

// A part may be null.
template <typename Visit>
void for_each_entry(const Dict* dict, const Visit& visit) {
  for (const auto [key, item] : dict->entries) {
    visit(key);
    visit(item);
  }
}

template <typename Visit>
void for_each_content(const Value* value, const Visit& visit) {
  switch (value->kind) {
    case Kind::Tuple: std::ranges::for_each(static_cast<const Tuple*>(value)->items, visit); break;
    case Kind::List: std::ranges::for_each(static_cast<const List*>(value)->items, visit); break;
    case Kind::Dict: for_each_entry(static_cast<const Dict*>(value), visit); break;
    case Kind::Method:
      visit(static_cast<const Method*>(value)->function);
      visit(static_cast<const Method*>(value)->self);
      break;
    case Kind::Generator:
      if (const Frame* frame = static_cast<const Generator*>(value)->frame) {
        std::ranges::for_each(frame->locals, visit);
        std::ranges::for_each(frame->stack, visit);
      }
      break;
    default: break;
  }
}

template <typename Visit>
void for_each_part(const Value* value, const Visit& visit) {
  for_each_content(value, visit);
  const Attributes* attributes = value->attributes_or_null.get();
  if (attributes == nullptr) return;
  if (attributes->dict != nullptr) for_each_entry(attributes->dict, visit);
  if (value->type == &PyFunction_Type) return;  // its fields appear as they are read
  for (const auto& field : attributes->fields) visit(field.second);
}

class Digest {
 public:
  void add(std::uint64_t number) { value_ = (value_ ^ (value_ >> 29U) ^ (number + 1)) * 0x9E3779B97F4A7C15U; }
  void add_address(const void* address) { add(reinterpret_cast<std::uintptr_t>(address)); }
  std::uint64_t value() const { return value_; }

 private:
  std::uint64_t value_ = 0;
};

// Zero for an outside object that is unchanged, however much of it has been read. Other changes to the
// outside than those seen here are among the trace's effects.
std::uint64_t digest_of(const Value* value) {
  Digest digest;
  if (value->kind == Kind::Iterator && static_cast<const Iterator*>(value)->position > 0)
    digest.add(static_cast<const Iterator*>(value)->position);
  if (value->is_outside() &&
      !(value->is_written && (value->kind == Kind::List || value->kind == Kind::Tensor)))
    return digest.value();

  if (value->is_outside()) {
    digest.add(0);
    for_each_content(value, [&](const Value* part) { digest.add_address(part); });
  } else {
    for_each_part(value, [&](const Value* part) { digest.add_address(part); });
  }
  if (value->kind == Kind::Generator && static_cast<const Generator*>(value)->frame != nullptr)
    digest.add(static_cast<const Generator*>(value)->frame->index);
  if (value->kind == Kind::Set) {
    const Ref keys = steal_or_throw(PySequence_Tuple(static_cast<const Set*>(value)->keys));
    for (PyObject* key : tuple_items(keys)) digest.add_address(key);
  }
  if (value->kind == Kind::Tensor && static_cast<const Tensor*>(value)->meta) {
    const TensorMeta& meta = *static_cast<const Tensor*>(value)->meta;
    for (const std::int64_t size : meta.sizes) digest.add(size);
    for (const std::int64_t stride : meta.strides) digest.add(stride);
    digest.add(meta.requires_grad ? 1 : 0);
  }
  return digest.value();
}

// Whether its digest can ever differ from what it is now.
bool can_change(const Value* value) {
  if (value->is_outside())
    return value->kind == Kind::Iterator || value->kind == Kind::List || value->kind == Kind::Tensor;
  return value->kind != Kind::Constant && value->kind != Kind::Method && value->type != &PyTuple_Type;
}

// A model may have hundreds of subgraphs, and each looks at all of these twice.
const std::vector<const Value*>& changeable_values(const Trace& trace) {
  struct Sifted {
    std::size_t seen = 0;
    std::vector<const Value*> values;
  };
  auto& [seen, values] = trace.notes<Sifted>();
  for (; seen < trace.values().size(); ++seen) {
    if (const Value* value = trace.values()[seen].get(); can_change(value)) values.push_back(value);
  }
  return values;
}

// dict[key] = value, on an outside dict and with a constant key
bool stores_item(const Effect& effect) {
  const PyObject* function = effect.call.function;
  return (function == find_in_mro(&PyDict_Type, "__setitem__"_py) ||
          function == find_in_mro(&PyODict_Type, "__setitem__"_py)) &&
         as<Constant>(effect.call.args.positional[1]) != nullptr;
}

bool is_interchangeable(Trace& trace, Value* left, Value* right) {
  if (resolve(left) == resolve(right)) return true;
  return as<Constant>(left) != nullptr && as<Constant>(right) != nullptr &&
         is_same_constant(trace.pin(left), trace.pin(right));
}

// Whether the dict has the value for the key that it had after the `earlier` effects.
bool is_restored(Trace& trace, Dict* dict, Value* key, std::span<const Effect> earlier) {
  Value* now = dict_get(trace, dict, key);
  for (const Effect& effect : earlier | std::views::reverse) {
    const Values& args = effect.call.args.positional;
    if (args.empty() || args[0] != dict) continue;
    if (!stores_item(effect)) return false;
    if (is_same_constant(trace.pin(args[1]), trace.pin(key))) return is_interchangeable(trace, args[2], now);
  }
  // A tensor that is read again is a new value, so the first reading is known by its source.
  const Source source = now->is_outside() ? trace.guards[now->source].source : Source();
  if (source.kind == Source::Kind::DictItem && source.base == dict->source && source.object != nullptr &&
      is_same_constant(source.object, key->real)) {
    return true;
  }
  Value* original = trace.read({.kind = Source::Kind::DictItem, .base = dict->source, .object = key->real});
  return original != nullptr && is_interchangeable(trace, original, now);
}

std::string describe(const Trace& trace, const Value* value) {
  return value->is_outside() ? source_name(trace.guards, value->source) : "a " + type_name(value->type);
}

}  // namespace

State::State(Trace& trace)
    : trace_(trace),
      effect_count_(trace.journal.effects.size()),
      snapshot_count_(trace.recording.snapshots.size()),
      overrides_(trace.overrides),
      context_values_(trace.journal.context_values) {
  const std::vector<const Value*>& values = changeable_values(trace);
  digests_.resize(values.size());
  std::ranges::transform(values, digests_.begin(), digest_of);
}

void State::drop_undone_effects() const {
  const auto earlier = std::span(trace_.journal.effects).first(effect_count_);
  const auto since = std::span(trace_.journal.effects).subspan(effect_count_);
  const auto is_undone = [&](const Effect& effect) {
    const Values& args = effect.call.args.positional;
    return is_restored(trace_, require<Dict>(args[0]), args[1], earlier);
  };
  if (std::ranges::all_of(since, stores_item) && std::ranges::all_of(since, is_undone))
    trace_.journal.effects.resize(effect_count_);
}

std::optional<std::string> State::first_change() const {
  if (trace_.journal.effects.size() != effect_count_) {
    const Recipe& call = trace_.journal.effects[effect_count_].call;
    const Values& args = call.args.positional;
    const std::string subject = args.empty() ? "" : " on " + describe(trace_, args[0]);
    const Ref name = optional_attribute(call.function, "__name__");
    return (name ? str_of(name) : "a call") + subject;
  }
  if (trace_.recording.snapshots.size() != snapshot_count_) return "a write to a tensor that was printed";
  if (trace_.overrides != overrides_) return "a change of __torch_function__ modes";
  if (trace_.journal.context_values != context_values_) return "a change of a context variable";
  const std::vector<const Value*>& values = changeable_values(trace_);
  for (std::size_t index = 0; index < values.size(); ++index) {
    const Value* value = values[index];
    const bool is_earlier = index < digests_.size();
    if ((is_earlier || value->is_outside()) && digest_of(value) != (is_earlier ? digests_[index] : 0))
      return "a change to " + describe(trace_, value);
  }
  return std::nullopt;
}

void for_each_reference(const Value* value, const std::function<void(const Value*)>& visit) {
  for_each_content(value, visit);
  if (value->kind == Kind::Iterator) visit(static_cast<const Iterator*>(value)->container);
  const Attributes* attributes = value->attributes_or_null.get();
  if (attributes == nullptr) return;
  if (attributes->dict != nullptr) for_each_entry(attributes->dict, visit);
  for (const auto& field : attributes->fields) visit(field.second);
  std::ranges::for_each(attributes->recipe.args.positional, visit);
  for (const auto& keyword : attributes->recipe.args.keywords) visit(keyword.second);
}

Values inner_iterators(const Value* value) {
  const auto* generator = value->kind == Kind::Generator ? static_cast<const Generator*>(value) : nullptr;
  if (generator == nullptr || generator->frame == nullptr || generator->state == Generator::State::Running ||
      generator->state == Generator::State::Finished) {
    return {};
  }
  // The first two parameters of the stand-in's generator are as the real type takes them.
  const Values& locals = generator->frame->locals;
  if (value->type == &PyZip_Type) return static_cast<const List*>(locals[0])->items;
  return value->type == &PyEnum_Type ? Values{locals[0]} : Values();
}

bool leads_to(const Value* value, const std::function<bool(const Value*)>& test) {
  std::unordered_set<const Value*> seen = {value};
  std::vector<const Value*> pending = {value};
  while (!pending.empty()) {
    const Value* next = pending.back();
    pending.pop_back();
    if (next->is_outside()) continue;
    if (test(next)) return true;
    for_each_part(next, [&](const Value* part) {
      if (part != nullptr && seen.insert(part).second) pending.push_back(part);
    });
  }
  return false;
}

}  // namespace torchtrace
