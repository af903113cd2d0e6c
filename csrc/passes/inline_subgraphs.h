// Replaces calls of invoke_subgraph by the operations of their bodies.
#pragma once

#include "graph/graph.h"

namespace torchtrace {

// For a backend that gains nothing from sharing, and works best on a flat graph. The bodies are the
// GraphModules among the attributes of `owner`. Calls within a body stay.
Graph inline_subgraphs(Graph graph, PyObject* owner);

}  // namespace torchtrace
