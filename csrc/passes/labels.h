// Numbers the nodes so that those that do the same to operands of the same kind have the same number.
#pragma once

#include <vector>

#include "passes/memory.h"

namespace torchtrace {

// A label covers the target, the constants (by type and value, so 1, 1.0 and True differ, as do 0.0 and
// -0.0), the descriptions of the operands and of the result, and the mode. It ignores which nodes the
// operands are, and where the call is in the source.
std::vector<int> label_nodes(const Graph& graph, const Behaviors& behaviors, const Memory& memory);

}  // namespace torchtrace
