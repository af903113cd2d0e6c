// The half of lowering that knows where each node's value is, and which values share memory.
#pragma once

#include <algorithm>
#include <set>
#include <utility>

#include "infer/inference.h"
#include "lower/lower.h"
#include "python/objects.h"

namespace torchtrace {

template <typename Visit>
void for_each_place(const Place& place, Visit&& visit) {
  visit(place);
  for (const Place& item : place.items) for_each_place(item, visit);
}

inline bool is_list(const Place& place) {
  return place.kind == Place::Kind::Sequence && place.object.get() == as_object(&PyList_Type);
}

// A node as infer() takes it: known constants are written out, and values stand for nodes.
struct ResolvedCall {
  Node node;
  std::vector<Operand> operands;
  ir::ValueIds values;   // of the operands
  bool is_known = true;  // false if some argument is just an Object
};

class Placer {
 protected:
  using ValueId = ir::ValueId;
  using Kind = Place::Kind;

  Placer(const Script& script, const Signature& signature, Symbols& symbols)
      : script_(script), graph_(script.graph), signature_(signature), symbols_(symbols) {
    lowered_.places.resize(graph_.size());
  }

  // What is known of a tensor or a number beyond the IR.
  struct Tracked {
    ValueId original = -1;  // the value that places know it by, if this is a retyping
    ValueId current = -1;   // its latest retyping, if any
    ValueId root = -1;      // the first that is known to have its memory, if another
    NodeId last_use = -1;
    bool is_outside = false;  // code that we know nothing of has seen it
  };

  Tracked& tracked(ValueId id) {
    tracked_.resize(function_.values.size());
    return tracked_[id];
  }
  ValueId original(ValueId id) { return tracked(id).original >= 0 ? tracked(id).original : id; }
  ValueId current(ValueId id) {
    return tracked(original(id)).current >= 0 ? tracked(original(id)).current : id;
  }
  ValueId root(ValueId id) {
    return tracked(original(id)).root >= 0 ? tracked(original(id)).root : original(id);
  }
  bool is_live(ValueId id) { return tracked(id).last_use > node_; }

  void settle(NodeId id, Place place) {
    const NodeId last_use = script_.last_use[id];
    for_each_place(place, [&](const Place& part) {
      if (part.value >= 0) tracked(part.value).last_use = std::max(tracked(part.value).last_use, last_use);
      if (part.cell >= 0)
        lowered_.last_use_of_cell[part.cell] = std::max(lowered_.last_use_of_cell[part.cell], last_use);
    });
    lowered_.places[id] = std::move(place);
  }

  int new_cell() {
    lowered_.last_use_of_cell.push_back(-1);
    return static_cast<int>(lowered_.last_use_of_cell.size()) - 1;
  }

  Place new_object() { return {.kind = Kind::Object, .cell = new_cell()}; }

  Place new_number(PyObject* example, std::optional<Size> size = {}) {
    return {.kind = Kind::Number,
            .value = function_.add(ir::Value::number(to_scalar(example)->type(), size)),
            .cell = new_cell(),
            .object = Ref::create(example)};
  }

  void mark_outside(ValueId id) {
    if (!std::exchange(tracked(root(id)).is_outside, true) || root(id) != id) outside_.insert(id);
  }

  Place new_outside_tensor(TensorMeta meta) {
    simplify(meta, symbols_);
    const ValueId id = function_.add({std::make_shared<TensorMeta>(std::move(meta))});
    mark_outside(id);
    return {.kind = Kind::Tensor, .value = id};
  }

  Place place_input(const Signature::Input& input) {
    if (input.number) return new_number(input.number, input.size);
    return input.tensor ? new_outside_tensor(*input.tensor) : new_object();
  }

  ValueId value_of_size(const Size& size) {
    const auto [entry, is_new] = size_values_.try_emplace(size.form());
    if (is_new) {
      entry->second = function_.add(ir::Value::number(c10::kLong, size));
      sizes_.push_back({.kind = ir::Instruction::Kind::Size, .results = {entry->second}});
    }
    return entry->second;
  }

  std::optional<Size> size_in(const Place& place) const {
    if (place.kind == Kind::Size) return symbols_.simplified(place.size);
    const std::optional<Size> size =
        place.kind == Kind::Number ? function_.values[place.value].size : std::nullopt;
    return size ? std::optional(symbols_.simplified(*size)) : std::nullopt;
  }

  static Place place_of(const Size& size) {
    return {.kind = size.is_constant() ? Kind::Constant : Kind::Size,
            .object = make_int(size.hint()),
            .size = size};
  }

  Argument resolve(const Place& place, ResolvedCall& call) {
    const auto operand = [&](ValueId id, Operand description) {
      call.operands.push_back(description);
      return Argument::of_node(call.values.emplace_back(id));
    };
    const std::optional<Size> size = size_in(place);
    if (place.kind == Kind::Constant || (size && size->is_constant()))
      return Argument::of_constant(place.object);
    switch (place.kind) {
      case Kind::Tensor:
        return operand(current(place.value), {.tensor = &function_.meta(current(place.value))});
      case Kind::Size: return operand(value_of_size(*size), {.number = place.object, .size = size});
      case Kind::Number: return operand(place.value, {.number = place.object, .size = size});
      default: call.is_known &= place.kind == Kind::Sequence && !exposed_lists_.contains(place.cell);
    }
    Argument sequence{.kind = is_list(place) ? Argument::Kind::List : Argument::Kind::Tuple};
    for (const Place& item : place.items) sequence.items.push_back(resolve(item, call));
    return sequence;
  }

  Argument resolve(const Argument& argument, ResolvedCall& call) {
    if (argument.kind == Argument::Kind::Node) return resolve(lowered_.places[argument.node], call);
    Argument resolved{.kind = argument.kind, .constant = argument.constant};
    resolved.items.reserve(argument.items.size());
    for (const Argument& item : argument.items) resolved.items.push_back(resolve(item, call));
    return resolved;
  }

  ResolvedCall resolve(const Node& node) {
    ResolvedCall call{.node = {.kind = node.kind, .target = node.target}};
    call.node.args.reserve(node.args.size());
    for (const Argument& argument : node.args) call.node.args.push_back(resolve(argument, call));
    for (const Keyword& keyword : node.kwargs)
      call.node.kwargs.push_back({keyword.name, resolve(keyword.value, call)});
    return call;
  }

  // For result[0] or result.values, where the result is a known sequence.
  const Place* picked_item(const Node& node) const {
    static PyObject* const getitem = imported("operator", "getitem").release();
    static PyObject* const getattr = imported("builtins", "getattr").release();
    if ((node.target.get() != getitem && node.target.get() != getattr) || node.args.size() != 2 ||
        node.args[0].kind != Argument::Kind::Node || node.args[1].kind != Argument::Kind::Constant) {
      return nullptr;
    }
    const Place& sequence = lowered_.places[node.args[0].node];
    if (sequence.kind != Kind::Sequence || exposed_lists_.contains(sequence.cell)) return nullptr;
    PyObject* key = node.args[1].constant;
    Py_ssize_t index = -1;
    if (node.target.get() == getitem && PyLong_CheckExact(key)) {
      index = PyNumber_AsSsize_t(key, nullptr);
      if (index < 0) index += std::ssize(sequence.items);
    } else if (const Ref fields = optional_attribute(sequence.object, "__match_args__");
               fields && node.target.get() == getattr) {
      index = PySequence_Index(fields, key);
      if (index < 0) PyErr_Clear();
    }
    return index >= 0 && index < std::ssize(sequence.items) ? &sequence.items[index] : nullptr;
  }

  // As operator.setitem or operator.iadd would. No tensor function takes a list in order to change it.
  bool writes_to_list(const Node& node) const {
    if (node.args.empty() || node.args[0].kind != Argument::Kind::Node) return false;
    if (!is_list(lowered_.places[node.args[0].node])) return false;
    const Ref module = optional_attribute(node.target, "__module__");
    return module && str_of(module) == "_operator";
  }

  ir::ValueIds values_used_by(const Node& node) const {
    ir::ValueIds values;
    for_each_use(node, [&](NodeId used) {
      for_each_place(lowered_.places[used], [&](const Place& place) {
        if (place.value >= 0) values.push_back(place.value);
      });
    });
    return values;
  }

  // `outputs` steps through the values of a recording's tensors. Without one, the call makes new values.
  Place place_outcome(const Outcome& outcome, const ResolvedCall& call, ValueId first_new,
                      const ValueId** outputs) {
    if (outcome.kind == Outcome::Kind::Constant || outcome.kind == Outcome::Kind::Size) {
      Place known =
          outcome.kind == Outcome::Kind::Size ? place_of(outcome.size) : Place{.object = outcome.object};
      if (outputs != nullptr) return known;
      // It may have been computed from numbers that change.
      const bool has_free_numbers = std::ranges::any_of(call.operands, &Operand::is_free_number);
      if (!has_free_numbers && known.kind == Kind::Size) return known;
      return to_scalar(known.object) ? new_number(known.object) : new_object();
    }
    if (outcome.kind == Outcome::Kind::Sequence) {
      Place sequence{.kind = Kind::Sequence, .cell = new_cell(), .object = outcome.object};
      for (const Outcome& item : outcome.items)
        sequence.items.push_back(place_outcome(item, call, first_new, outputs));
      return sequence;
    }
    const ValueId id = outputs != nullptr     ? *(*outputs)++
                       : outcome.same_as >= 0 ? call.values[outcome.same_as]
                                              : function_.add({});
    if (id >= first_new) {
      // A recording below autograd doesn't show which results have a history.
      std::shared_ptr<const TensorMeta>& meta = function_.values[id].meta;
      if (!meta || *meta != outcome.meta) meta = std::make_shared<TensorMeta>(outcome.meta);
      if (outcome.view_of >= 0) {
        const ValueId base = root(call.values[outcome.view_of]);
        tracked(id).root = base;
      }
    }
    return {.kind = Kind::Tensor, .value = original(id)};
  }

  // The tracer may have left a hint of a node's result.
  bool is_usable(const std::optional<TensorMeta>& hint) const {
    if (!hint || signature_.is_generalised()) return false;
    const Sizes& known = symbols_.all();
    return std::ranges::all_of(hint->forms, [&](const Polynomial* form) {
      return std::ranges::none_of(symbols_in({0, form}),
                                  [&](int symbol) { return known.at(symbol).is_constant(); });
    });
  }

  TensorMeta at_own_hints(TensorMeta meta) const {
    if (!meta.has_symbols()) return meta;
    const std::vector<std::int64_t> hints = hints_of(symbols_.all());
    for (int dim = 0; dim < meta.rank(); ++dim) {
      meta.sizes[dim] = meta.size(dim).at(hints);
      meta.strides[dim] = meta.stride(dim).at(hints);
    }
    Sizes sizes = meta.all_sizes();
    for (Size& size : sizes) size = settled(size);
    meta.set_layout(sizes, meta.all_strides());
    return meta;
  }

  const Script& script_;
  const Graph& graph_;
  const Signature& signature_;
  Symbols& symbols_;
  Lowered lowered_;
  ir::Function& function_ = lowered_.function;
  NodeId node_ = -1;  // the one that is being lowered
  std::set<ValueId> outside_;
  std::set<int> exposed_lists_;         // the cells of the lists that other code may have changed
  std::vector<ir::Instruction> sizes_;  // they go first, so as to split no stretch

 private:
  std::vector<Tracked> tracked_;
  std::unordered_map<const Polynomial*, ValueId> size_values_;
};

}  // namespace torchtrace
