// The order that a graph's effects impose, beyond the flow of values.
#pragma once

#include "passes/memory.h"
#include "passes/topological_sort.h"

namespace torchtrace {

// Any order of the nodes that honours these and their operands means what the graph's own order does:
//   - a write keeps its place among the reads and writes of the same memory;
//   - random operations draw in the same order;
//   - an operation that can fail keeps its place among writes to external memory;
//   - nothing crosses a change of mode or an opaque call.
// What follows by transitivity is left out, so that the size is linear in the graph's.
Dependencies effect_order(const Graph& graph, const Behaviors& behaviors, const Memory& memory);

}  // namespace torchtrace
