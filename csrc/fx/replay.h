// Runs a graph's torch-level calls straight from the IR.
//
// This is the `forward` of a GraphModule until somebody needs its source: generating and compiling that takes
// over ten times as long as everything else in to_fx, and the result is no faster.
#pragma once

#include "graph/graph.h"

namespace torchtrace {

// A Python callable `replay(owner, inputs)`, with a tuple of one value per Input. `owner` is the module that
// GetAttr and CallModule nodes refer to. Like FX's code, it drops each value after its last use.
Ref make_replay(Graph graph);

// A Python function from a GraphModule to the replay of the graph that it holds then.
Ref replay_factory();

}  // namespace torchtrace
