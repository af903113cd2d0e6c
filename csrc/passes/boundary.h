// What may cross the boundary of a subgraph. invoke_subgraph is taken to be a pure function from distinct
// tensors and integers to new tensors, and its backward pass reads its operands again.
#pragma once

#include <vector>

#include "passes/analysis.h"

namespace torchtrace {

struct Interface {
  std::vector<std::vector<NodeId>> inputs;  // of each copy, in the order of the body's parameters
  std::vector<int> outputs;                 // the slots that any copy's surroundings use
};

class Boundary {
 public:
  explicit Boundary(Analysis& analysis) : analysis_(analysis), places_(analysis.graph.size()) {}

  // Puts the slots in the first copy's order, and removes those that break a rule until none does.
  // What is left may be too small to share.
  void trim(Region& region);
  Interface interface_of(const Region& region);

 private:
  struct Place {
    int copy = -1;
    int slot = -1;
  };
  class Inspection;

  Analysis& analysis_;
  std::vector<Place> places_;  // all empty between inspections
};

}  // namespace torchtrace
