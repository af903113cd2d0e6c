// Conversion between the IR and torch.fx.
#pragma once

#include "graph/graph.h"

namespace torchtrace {

// A GraphModule with the inputs first, and meta["stack_trace"], ["nn_module_stack"], ["tensor_meta"] and a
// lazily made ["example_value"] on its nodes. An Input's target is its name, made unique if need be.
Ref to_fx(const Graph& graph);

// The graph that a GraphModule holds now. GetAttr and CallModule targets stay paths into that module.
Graph from_fx(PyObject* graph_module);

}  // namespace torchtrace
