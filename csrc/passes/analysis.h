// A graph indexed for the search for repeated regions.
#pragma once

#include <vector>

#include "passes/memory.h"
#include "passes/region.h"
#include "passes/topological_sort.h"

namespace torchtrace {

struct Analysis {
  Analysis(const Graph& graph, const Behaviors& behaviors);

  const Graph& graph;
  const Behaviors& behaviors;
  Memory memory;
  std::vector<int> labels;
  std::vector<std::vector<NodeId>> operands;  // one for each use, left to right
  std::vector<std::vector<NodeId>> users;     // each once, sorted by label and then by position
  Dependencies predecessors;                  // through values and through effects
  Dependencies successors;
  std::vector<bool> gets_gradient;  // from some output of the graph

  // The state of the search.
  std::vector<bool> is_available;   // it is a call that could be in a region, and is in none yet
  std::vector<Obstacle> obstacles;  // the last reason why it was left out of one
};

}  // namespace torchtrace
