// Sizes that change from call to call. To the rest of the tracer such a size is a number that varies, with a
// source that the guards compute from the inputs' sizes. This translates between those numbers and the
// symbols that inference computes with.
#pragma once

#include <optional>
#include <span>

#include "trace/protocols/protocols.h"

namespace torchtrace {

// Guards an outside tensor's metadata. The sizes that vary are left open, and get symbols.
void guard_tensor(Trace& trace, Tensor* tensor);

// Whether the graph's sizes, or the ints that decide them, have symbols.
inline bool has_symbols(const Trace& trace) { return trace.recording.sizes.are_in_use; }

// An int that varies, in symbols. Nothing unless it comes from a size, or has been seen to change.
std::optional<Size> size_of(Trace& trace, SourceId source);
// The inverse.
Value* value_of(Trace& trace, const Size& size);

// Guards them from here on.
void assume(Trace& trace, std::span<const Condition> conditions);
// If the guard on this source depends on a size, notes the line that it is for.
void note_cause(Trace& trace, SourceId source);

// The node that computes a number from the sizes of the graph's tensors. -1 if it has to be an input instead.
NodeId size_node(Trace& trace, SourceId source);

// Lets the GraphModule of the trace's graph have example values with PyTorch's own symbols.
void annotate_symbols(Trace& trace, const Graph& graph, PyObject* graph_module);
// Guards what a backend has assumed of those.
void guard_backends_assumptions(Trace& trace);

}  // namespace torchtrace
