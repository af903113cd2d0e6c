#include <algorithm>
#include <map>
#include <numeric>

#include "optimize/passes.h"

namespace torchtrace::ir {
namespace {

// Sharing a result keeps it alive for longer than eager would, so a large one is only shared with a near
// neighbour.
constexpr std::int64_t kManyElements = 1 << 14;
constexpr std::size_t kNearInstructions = 8;

class Sharer {
 public:
  explicit Sharer(Function& function)
      : function_(function),
        is_seen_(find_escaping(function)),
        is_stored_(function.values.size()),
        stand_ins_(function.values.size()) {
    std::iota(stand_ins_.begin(), stand_ins_.end(), 0);
    for (const Instruction& instruction : function.instructions) {
      if (instruction.kind == Instruction::Kind::Store) is_stored_[instruction.operands[0]] = true;
    }
    // What happens to a view happens to its base.
    for (auto id = std::ssize(function.values) - 1; id >= 0; --id) {
      const ValueId base = function.values[id].base;
      if (base >= 0 && is_seen_[id]) is_seen_[base] = true;
      if (base >= 0 && is_stored_[id]) is_stored_[base] = true;
    }
  }

  void run() {
    std::vector<Instruction> all = std::exchange(function_.instructions, {});
    for (Instruction& instruction : all) {
      for (ValueId& id : instruction.operands) id = stand_ins_[id];
      for (const ValueId id : instruction.results) {
        ValueId* base = id >= 0 ? &function_.values[id].base : nullptr;
        if (base != nullptr && *base >= 0) *base = stand_ins_[*base];
      }
      const bool is_pure =
          instruction.kind == Instruction::Kind::Compute || instruction.kind == Instruction::Kind::View;
      if (!is_pure && instruction.kind != Instruction::Kind::Record) earlier_.clear();
      if (!is_pure || !share(instruction)) function_.instructions.push_back(std::move(instruction));
    }
  }

 private:
  bool share(const Instruction& instruction) {
    const auto any_result = [&](auto test) {
      return std::ranges::any_of(instruction.results, [&](ValueId id) { return id >= 0 && test(id); });
    };
    if (instruction.has_effect || any_result([&](ValueId id) { return is_stored_[id]; })) return false;
    // Calls with one operator and equal constants come from one memoised recording.
    const std::size_t position = function_.instructions.size();
    std::size_t& earlier =
        earlier_.try_emplace({instruction.call.get(), instruction.operands}, position).first->second;
    const bool is_large = instruction.kind == Instruction::Kind::Compute && any_result([&](ValueId id) {
                            return extent_of(function_.meta(id)) > kManyElements;
                          });
    // Each tensor that others see must be one of its own.
    if (earlier == position || (is_large && position - earlier > kNearInstructions) ||
        any_result([&](ValueId id) { return is_seen_[id]; })) {
      earlier = position;
      return false;
    }
    for (std::size_t i = 0; i < instruction.results.size(); ++i) {
      if (instruction.results[i] >= 0)
        stand_ins_[instruction.results[i]] = function_.instructions[earlier].results[i];
    }
    return true;
  }

  Function& function_;
  std::vector<bool> is_seen_;
  std::vector<bool> is_stored_;
  std::vector<ValueId> stand_ins_;
  std::map<std::pair<const Call*, ValueIds>, std::size_t> earlier_;
};

}  // namespace

void share_repeats(Function& function) { Sharer(function).run(); }

}  // namespace torchtrace::ir
