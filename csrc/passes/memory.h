// Which values of a graph may share memory.
#pragma once

#include <vector>

#include "passes/behavior.h"

namespace torchtrace {

class Memory {
 public:
  Memory(const Graph& graph, const Behaviors& behaviors);

  // The same for a tensor and all its views: the first of those nodes.
  NodeId base_of(NodeId id) const { return bases_[id]; }
  // Whether code outside the graph can reach it. Any two such values may overlap, whatever their bases.
  bool is_external(NodeId id) const { return is_external_[bases_[id]]; }
  bool is_written_after(NodeId id, NodeId position) const { return last_writes_[bases_[id]] > position; }
  // The same for nodes whose values may be one Python object.
  NodeId object_of(NodeId id) const { return objects_[id]; }

 private:
  std::vector<NodeId> bases_;
  std::vector<NodeId> objects_;
  std::vector<bool> is_external_;    // by base
  std::vector<NodeId> last_writes_;  // by base
};

}  // namespace torchtrace
