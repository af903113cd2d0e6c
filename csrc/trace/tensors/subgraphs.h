// Functions that are traced into a graph of their own, for one node to run under a transform of PyTorch's.
// The stand-ins of those transforms drive this, through intrinsics.
#pragma once

#include "trace/trace.h"

namespace torchtrace {

// Breaks if torch.func's wrappers would answer a question, named as Tensor has it, unlike the plain tensors
// that stand for them.
void check_question(const Trace& trace, PyObject* name);

// Whether the callee is a higher-order operator, or one of the targets in torchtrace._fx.transforms.
bool runs_subgraph(PyObject* callee);

}  // namespace torchtrace
