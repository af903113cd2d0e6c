// Adding nodes to a trace's graph.
#pragma once

#include "trace/trace.h"

namespace torchtrace {

// Appends a node, with the user's stack as its origin.
NodeId add_node(Trace& trace, Node node);

// The node of a tensor or of a number that varies. An outside one becomes an input on first use.
NodeId node_of(Trace& trace, Value* value);
NodeId number_node(Trace& trace, SourceId source);

// The user's stack: the frames of stand-ins and plumbing are left out.
std::shared_ptr<const Origin> current_origin(Trace& trace);

}  // namespace torchtrace
