// Finds the regions of a graph that can share one body without any change in meaning.
#pragma once

#include <vector>

#include "passes/boundary.h"

namespace torchtrace {

struct SharedRegion {
  Region region;  // its slots are in an order that suits every copy
  Interface interface;
};

struct Sharing {
  std::vector<SharedRegion> regions;  // in the order of their first nodes
  // After these, each copy can be replaced by a call in the place of its node with the highest number.
  std::vector<Move> moves;
  std::vector<Obstacle> obstacles;  // for each node that was left outside, the reason if there is one
};

// Greedy: the region that saves the most operations is taken first, and then the best of what is left.
// The graph's last node must be its output.
Sharing deduplicate(const Graph& graph, const Behaviors& behaviors);

}  // namespace torchtrace
