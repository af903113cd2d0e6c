// Adding nodes to a trace's graph.
#pragma once

#include <functional>

#include "trace/trace.h"

namespace torchtrace {

// Appends a node, with the user's stack as its origin.
NodeId add_node(Trace& trace, Node node);
// The same for a node whose value takes tensor work to compute; see exits.h.
NodeId add_operation(Trace& trace, Node node, bool may_fail = false);

// The node of a tensor, a generator, or a number that is late or varies. An outside one becomes an input on
// first use.
NodeId node_of(Trace& trace, Value* value);
NodeId number_node(Trace& trace, SourceId source);

// A tuple, list, slice or dict as the argument of a node. `convert` is called for each of its parts.
Argument to_structure(Trace& trace, Value* container, const std::function<Argument(Value*)>& convert);

}  // namespace torchtrace
