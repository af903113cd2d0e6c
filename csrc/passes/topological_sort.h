// Ordering nodes by their dependencies. Nothing here recurses, so depth is no limit.
#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"

namespace torchtrace {

// For each node, those that must come before it. Unlike in a Graph, they may have higher numbers.
using Dependencies = std::vector<std::vector<NodeId>>;

// For each node, those that must come after it.
Dependencies reversed(const Dependencies& dependencies);

// The nodes of one cycle, each of which must come before the next. Empty if there is none.
std::vector<NodeId> find_cycle(const Dependencies& dependencies);

struct Move {
  NodeId node;
  NodeId after;  // -1 for the front
  bool operator==(const Move&) const = default;
};

// The moves that, made in turn, put the nodes in an order that honours the dependencies; nothing if there is
// a cycle. It either delays nodes until they are ready or fetches what they need, whichever moves fewer.
std::optional<std::vector<Move>> stable_topological_sort(const Dependencies& dependencies);

}  // namespace torchtrace
