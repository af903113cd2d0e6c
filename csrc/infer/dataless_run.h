// Runs a graph on tensors without data while autograd records it, to find what a backward pass would give.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "torch/tensors.h"

namespace torchtrace {

class DatalessRun {
 public:
  struct Pass {
    std::vector<NodeId> outputs;
    std::vector<NodeId> tangents;
    std::vector<NodeId> inputs;
    bool retains = false;
    bool creates_graph = false;
  };
  struct Gradient {
    Ref tensor;                      // None if the pass doesn't reach the input
    std::optional<TensorMeta> meta;  // at the hints
    // Among the tangents and then the gradients, the first that is this tensor, and the first with its
    // memory.
    int same_as = -1;
    int view_of = -1;
  };
  // What stands for a node that is an input or a late number, and no tensor. Null for any other.
  using ExampleOf = std::function<Ref(NodeId)>;

  // Runs the nodes that it has not yet, from the modes in which the graph starts.
  void catch_up(const Graph& graph, const Modes& at_start, const ExampleOf& example_of);
  // One for each input. Nothing if the pass can't be made without data, or raises; `obstacle` then says why.
  std::optional<std::vector<Gradient>> differentiate(const Pass& pass);
  // Takes this as the value of a node that it is not to run.
  void settle(NodeId id, Ref value);

  const std::string& obstacle() const { return obstacle_; }

 private:
  Ref run(const Node& node);
  Ref simulate(const std::function<Ref()>& call);

  std::vector<Ref> values_;  // null for what only data could give
  NodeId next_ = 0;
  std::optional<Modes> modes_;
  bool is_lost_ = false;  // some history is not what it would be
  std::string obstacle_;
};

}  // namespace torchtrace
