#include "lower/cached_casts.h"

#include <algorithm>
#include <ranges>

#include "ops/cached_cast.h"

namespace torchtrace {
namespace {

using ir::Instruction;

bool is_cached_cast(const Instruction& instruction) {
  return instruction.call != nullptr && instruction.call->is_cached_cast;
}

}  // namespace

bool has_cached_cast(const ir::Function& recording) {
  return std::ranges::any_of(recording.instructions, is_cached_cast);
}

// Any tensor from outside may share a weight's memory.
bool has_left_weights_alone(const ir::Function& function, ir::ValueId first) {
  return std::ranges::none_of(
      function.instructions | std::views::reverse | std::views::take_while(&Instruction::is_in_stretch),
      [&](const Instruction& each) {
        return each.kind == Instruction::Kind::Store &&
               position_of(function, each.operands[0], first).root < first;
      });
}

void hoist_cached_casts(ir::Function& function) {
  std::vector<Instruction>& all = function.instructions;
  for (auto start = all.begin(); start != all.end();) {
    start = std::find_if(start, all.end(), std::mem_fn(&Instruction::is_in_stretch));
    const auto end = std::find_if_not(start, all.end(), std::mem_fn(&Instruction::is_in_stretch));
    // What the stretch itself has made of a weight is a view, whose casts autocast doesn't keep.
    const auto makes = std::find_if(
        start, end, [](const Instruction& each) { return !each.results.empty() && each.results[0] >= 0; });
    const auto is_hoisted = [first = makes != end ? makes->results[0] : 0](const Instruction& each) {
      return is_cached_cast(each) && each.operands[0] < first;
    };
    if (std::any_of(start, end, is_hoisted)) {
      for (Instruction& cast : std::span(start, std::stable_partition(start, end, is_hoisted))) {
        cast.kind = Instruction::Kind::Eager;
        cast.call =
            std::make_shared<ir::Call>(ir::Call{cached_cast(),
                                                facts_of(cached_cast()),
                                                {{.kind = ir::Parameter::Kind::Operand},
                                                 {.constant = dtype_of(function.meta(cast.results[0]))},
                                                 {.constant = cast.has_grad_mode}}});
      }
    }
    start = end;
  }
}

}  // namespace torchtrace
