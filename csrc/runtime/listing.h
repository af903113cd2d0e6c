// A functional graph as Python's plain data, from which torchtrace/_export/aten_graph.py makes FX nodes.
#pragma once

#include "lower/kernel_log.h"

namespace torchtrace {

// For each value: its sizes, strides, offset, dtype and device, or None if it is no tensor.
Ref list_layouts(const FunctionalGraph& graph);

// For each instruction: the operator's name and overload, args, kwargs, results, node, and whether it belongs
// to the backward pass. A value is a tuple of its id. Arguments that have their defaults are left out.
Ref list_instructions(const FunctionalGraph& graph);

}  // namespace torchtrace
