#include <algorithm>
#include <ranges>

#include "optimize/passes.h"

namespace torchtrace::ir {

void eliminate_dead_code(Function& function) {
  using Kind = Instruction::Kind;
  std::vector<bool> is_needed(function.values.size());
  for (const ValueId id : function.outputs) is_needed[id] = true;

  std::vector<Instruction> kept;
  for (Instruction& instruction : function.instructions | std::views::reverse) {
    const bool only_defines =
        instruction.kind == Kind::Compute || instruction.kind == Kind::View || instruction.kind == Kind::Size;
    const bool is_used =
        std::ranges::any_of(instruction.results, [&](ValueId id) { return id >= 0 && is_needed[id]; });
    if (only_defines && !is_used && !must_run(function, instruction)) continue;
    for_each_need(instruction, [&](ValueId id) { is_needed[id] = true; });
    kept.push_back(std::move(instruction));
  }
  std::ranges::reverse(kept);
  function.instructions = std::move(kept);
}

}  // namespace torchtrace::ir
