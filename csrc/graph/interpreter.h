// Calls a graph's nodes through Python. Like FX's code, it drops each value after its last use.
#pragma once

#include <span>
#include <vector>

#include "graph/evaluation.h"

namespace torchtrace {

// It changes nothing of its own, so threads and recursive calls can share it.
class GraphInterpreter {
 public:
  // Raises ValueError if a node is used before it is defined.
  explicit GraphInterpreter(Graph source);

  // A value for each node, with only the inputs filled in.
  std::vector<Ref> input_values(std::span<PyObject* const> arguments) const;
  // Runs the nodes from `first` on. `values` has those of the earlier ones that are still needed, and `owner`
  // is the module that GetAttr and CallModule nodes refer to.
  Ref run_from(NodeId first, std::vector<Ref> values, PyObject* owner) const;
  // One node.
  Ref call(NodeId id, const ValueOf& value_of, PyObject* owner) const;

  Graph graph;
  std::vector<NodeId> inputs;
  NodeId output = -1;            // if there is one
  std::vector<NodeId> last_use;  // of each node, by a side exit too; itself if it has none

 private:
  struct Arguments {
    std::vector<Ref> owned;
    std::vector<PyObject*> borrowed;
  };
  Ref call(NodeId id, const auto& value_of, PyObject* owner, Arguments& arguments) const;

  void keep_for_exits();

  std::vector<Ref> keyword_names_;                   // for each node; null without keywords
  std::vector<std::pair<NodeId, NodeId>> releases_;  // each last use and its node, in order
};

}  // namespace torchtrace
