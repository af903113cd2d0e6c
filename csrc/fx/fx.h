// Conversion between the IR and torch.fx.
#pragma once

#include <span>

#include "graph/stoppage.h"

namespace torchtrace {

// A GraphModule with the inputs first, and meta["stack_trace"], ["nn_module_stack"], ["tensor_meta"] and a
// lazily made ["example_value"] on its nodes. An Input's target is its name, made unique if need be.
// Of `examples`, one per Input if given, only the numbers are kept: as those inputs' example values.
//
// Where FX's code generator would change a call's meaning, the call is spelled another way: a constant whose
// repr is not its source becomes a get_attr node, a function that FX can't name is called through an alias,
// and `2 += x` becomes `2 + x`.
Ref to_fx(const Graph& graph, std::span<PyObject* const> examples = {});

// The graph that a GraphModule holds now. GetAttr and CallModule targets stay paths into that module.
// Node i is the i-th of `graph_module.graph.nodes`. Aliases and constants made by to_fx are themselves again,
// which leaves the GetAttr of such a constant unused. Tensor metadata is what each node's meta says, origins
// are those that to_fx recorded, and effects are not known.
Graph from_fx(PyObject* graph_module);

// from_fx without tensor metadata or origins, which takes a fraction of the time.
Graph calls_from_fx(PyObject* graph_module);

// Null unless the exception has come out of the code that FX generates for a graph.
std::unique_ptr<Stoppage> stoppage_in_generated_code(PyObject* exception);

}  // namespace torchtrace
