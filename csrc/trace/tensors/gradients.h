// Backward passes in a trace. Each is one node, whose results become the leaves' `.grad` like any other
// value.
#pragma once

#include "trace/trace.h"

namespace torchtrace {

Value* gradient_of(Trace& trace, Tensor* leaf);
// `value` is None, or suits the leaf.
void set_gradient(Trace& trace, Tensor* leaf, Value* value);

// For graph_break(). True if it is torch.optim's own, and the trace can go on.
bool passes_break_of_optimizer(Trace& trace);

}  // namespace torchtrace
