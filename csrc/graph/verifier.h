// Checks the invariants that graph.h states. Worth running after each pass.
#pragma once

#include <stdexcept>

#include "graph/graph.h"

namespace torchtrace {

// A bug in whatever made the graph. The message starts with the node's number.
struct InvalidGraph : std::logic_error {
  using std::logic_error::logic_error;
};

// Throws InvalidGraph for the first node that is malformed, or unless the last node is the only Output.
void verify(const Graph& graph);

}  // namespace torchtrace
