// Sizes that change from call to call. To the rest of the tracer such a size is a number that varies, with a
// source that the guards compute from the inputs' sizes. Symbols exist only here and in torchtrace._fx.sizes,
// to find out how an operation's sizes follow from its operands'.
#pragma once

#include "infer/inference.h"
#include "trace/protocols.h"

namespace torchtrace {

// Guards an outside tensor's metadata. The sizes that vary are left open, and give it a layout.
void guard_tensor(Trace& trace, Tensor* tensor);

// Guards a tensor's sizes to stay what they are now.
void specialize(Trace& trace, Tensor* tensor);

// Whether a number that varies is worth a symbol: it comes from a size, or has been seen to change.
bool deserves_symbol(Trace& trace, SourceId source);

// The operands are the values that the call's nodes index. With `has_symbolic_ints`, those that are ints get
// symbols; otherwise the call is known to do the same for any.
struct SymbolicCall {
  const Node& node;
  const Values& operands;
  bool has_symbolic_ints;
};
// A tuple with the layout, or None, of each tensor in the outcome. Null if they can't be had.
Ref infer_layouts(Trace& trace, const SymbolicCall& call, const Outcome& outcome);
// The answer to a question about sizes or strides. Null if it can't be had.
Value* answer_symbolically(Trace& trace, const SymbolicCall& call);

// The node that computes a number from the sizes of the graph's tensors. -1 if it has to be an input instead.
NodeId size_node(Trace& trace, SourceId source);

// Gives the GraphModule of a trace with symbols example values that have them.
void annotate_symbols(Trace& trace, PyObject* graph_module);
// Adds the guards for all that has been assumed of the symbols, by the backend too.
void guard_symbols(Trace& trace);

}  // namespace torchtrace
