#include "passes/boundary.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>
#include <unordered_set>

#include "passes/disjoint_sets.h"

namespace torchtrace {

// One look at a region. The copies are wired alike, so the first speaks for all about the inside;
// what surrounds them differs.
class Boundary::Inspection {
 public:
  Inspection(Boundary& boundary, const Region& region)
      : analysis_(boundary.analysis_),
        places_(boundary.places_),
        region_(region),
        first_(region.copies.front()) {
    for (int copy = 0; copy < region.count(); ++copy) {
      for (int slot = 0; slot < region.size(); ++slot) places_[region.copies[copy][slot]] = {copy, slot};
    }
  }
  ~Inspection() {
    for (const Copy& copy : region_.copies) {
      for (const NodeId id : copy) places_[id] = {};
    }
  }
  Inspection(const Inspection&) = delete;
  Inspection& operator=(const Inspection&) = delete;

  // Removing a slot makes new inputs and outputs, so the rules hold only once this keeps every slot.
  std::vector<int> slots_to_keep() {
    check_inputs();
    check_outputs();
    std::vector<int> kept;
    for (int slot = 0; slot < region_.size(); ++slot) {
      if (is_kept(slot)) kept.push_back(slot);
    }
    return kept;
  }

  Interface interface() const {
    Interface found{.inputs = std::vector<std::vector<NodeId>>(region_.count())};
    std::unordered_set<NodeId> seen;
    for (int slot = 0; slot < region_.size(); ++slot) {
      if (is_output(slot)) found.outputs.push_back(slot);
      const std::vector<NodeId>& operands = analysis_.operands[first_[slot]];
      for (std::size_t i = 0; i < operands.size(); ++i) {
        if (is_inside(operands[i], 0) || !seen.insert(operands[i]).second) continue;
        for (int copy = 0; copy < region_.count(); ++copy) {
          found.inputs[copy].push_back(analysis_.operands[region_.copies[copy][slot]][i]);
        }
      }
    }
    return found;
  }

 private:
  bool is_inside(NodeId id, int copy) const { return places_[id].copy == copy; }
  bool is_kept(int slot) const { return is_inside(first_[slot], 0); }
  const ValueFacts& value_of(NodeId id) const { return analysis_.behaviors[id].value; }

  bool is_output(int slot) const {
    for (int copy = 0; copy < region_.count(); ++copy) {
      const auto is_outside = [&](NodeId user) { return !is_inside(user, copy); };
      if (std::ranges::any_of(analysis_.users[region_.copies[copy][slot]], is_outside)) return true;
    }
    return false;
  }

  void remove(int slot, Obstacle obstacle) {
    for (const Copy& copy : region_.copies) {
      places_[copy[slot]] = {};
      analysis_.obstacles[copy[slot]] = obstacle;
    }
  }

  // Whether a node of the first copy, or an operand of one, may share memory with an input.
  bool is_borrowed(NodeId id) const { return !is_inside(id, 0) || is_borrowed_[places_[id].slot]; }

  void check_inputs() {
    const auto borrowed = [&](NodeId id) { return is_borrowed(id); };
    for (int slot = 0; slot < region_.size(); ++slot) {
      const Behavior& behavior = analysis_.behaviors[first_[slot]];
      is_borrowed_[slot] = std::ranges::any_of(behavior.aliased, borrowed);
      Obstacle obstacle =
          std::ranges::any_of(behavior.written, borrowed) ? obstacle::kWritesInput : Obstacle();
      for (int copy = 0; copy < region_.count() && obstacle.empty(); ++copy)
        obstacle = input_obstacle(copy, slot);
      if (!obstacle.empty()) remove(slot, obstacle);
    }
  }

  Obstacle input_obstacle(int copy, int slot) {
    const NodeId id = region_.copies[copy][slot];
    for (const NodeId before : analysis_.predecessors[id]) {
      if (is_inside(before, copy) && places_[before].slot > slot) return obstacle::kWriteOrder;
    }
    for (const NodeId operand : analysis_.operands[id]) {
      if (is_inside(operand, copy)) continue;
      if (value_of(operand).kind == ValueFacts::Kind::Other) return obstacle::kInputKind;
      if (value_of(operand).kind == ValueFacts::Kind::Integer) continue;
      if (is_differentiated_ && analysis_.memory.is_written_after(operand, id))
        return obstacle::kInputChanges;
      // The body is traced once, and a tensor that is passed twice would tie two parameters for all calls.
      const std::int64_t object = std::int64_t{analysis_.memory.object_of(operand)} * region_.count() + copy;
      if (passed_.try_emplace(object, operand).first->second != operand) return obstacle::kRepeatedInput;
    }
    return {};
  }

  // Backwards, so that a whole chain of views goes in one sweep.
  void check_outputs() {
    DisjointSets sharing(region_.size());
    for (int slot = 0; slot < region_.size(); ++slot) {
      for (const NodeId operand : analysis_.behaviors[first_[slot]].aliased) {
        if (is_kept(slot) && is_inside(operand, 0)) sharing.unite(slot, places_[operand].slot);
      }
    }
    std::vector<int> output_in(region_.size(), -1);  // by set
    for (int slot = region_.size() - 1; slot >= 0; --slot) {
      if (!is_kept(slot) || !is_output(slot)) continue;
      int& later_alias = output_in[sharing.find(slot)];
      if (const Obstacle obstacle = output_obstacle(slot); !obstacle.empty()) {
        remove(slot, obstacle);
      } else if (const int other = std::exchange(later_alias, slot); other >= 0) {
        remove(other, obstacle::kAliasesOutput);
      }
    }
  }

  Obstacle output_obstacle(int slot) const {
    if (value_of(first_[slot]).kind != ValueFacts::Kind::Tensor) return obstacle::kOutputKind;
    if (is_borrowed_[slot]) return obstacle::kAliasesInput;
    // It would get a gradient of zeros instead, and zero times an infinite derivative is NaN.
    for (int copy = 0; copy < region_.count() && value_of(first_[slot]).may_require_grad; ++copy) {
      if (has_backward_[copy] && !analysis_.gets_gradient[region_.copies[copy][slot]])
        return obstacle::kNoGradient;
    }
    return {};
  }

  std::vector<bool> find_backward_passes() const {
    std::vector<bool> found;
    found.reserve(region_.copies.size());
    for (const Copy& copy : region_.copies) {
      found.push_back(std::ranges::any_of(copy, [&](NodeId id) { return analysis_.gets_gradient[id]; }));
    }
    return found;
  }

  Analysis& analysis_;
  std::vector<Place>& places_;
  const Region& region_;
  const Copy& first_;
  std::vector<bool> has_backward_ = find_backward_passes();  // by copy
  bool is_differentiated_ = std::ranges::find(has_backward_, true) != has_backward_.end();
  std::vector<bool> is_borrowed_ = std::vector<bool>(region_.size());
  std::unordered_map<std::int64_t, NodeId> passed_;  // by object and copy: the input that it is
};

void Boundary::trim(Region& region) {
  std::vector<int> slots(region.size());
  std::iota(slots.begin(), slots.end(), 0);
  std::ranges::sort(slots, {}, [&](int slot) { return region.copies.front()[slot]; });
  do {
    region.select(slots);
    if (region.saving() == 0) return;
    slots = Inspection(*this, region).slots_to_keep();
  } while (std::ssize(slots) < region.size());
}

Interface Boundary::interface_of(const Region& region) { return Inspection(*this, region).interface(); }

}  // namespace torchtrace
