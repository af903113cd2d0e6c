// A torch-level graph, with what every plan for it needs to know.
#pragma once

#include <vector>

#include "graph/evaluation.h"
#include "graph/graph.h"

namespace torchtrace {

struct Script {
  // Raises ValueError for a graph that can't be run.
  Script(Graph graph, PyObject* owner);

  Graph graph;
  Ref owner;  // the module that GetAttr and CallModule nodes refer to
  std::vector<NodeId> inputs;
  NodeId output = -1;
  std::vector<NodeId> last_use;  // of each node; itself if it has none

  // What a GetAttr or CallModule node's path leads to now.
  Ref look_up(const Node& node) const { return follow_path(owner, node.target); }
};

}  // namespace torchtrace
