// What a plan runs, for people.
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"

namespace torchtrace {

struct Plan;

struct Launch {
  // In the order of torchtrace._capture.plans.KINDS.
  enum class Kind : std::uint8_t {
    Fused,
    Layer,       // a kernel of ours, at the sizes at which it beats the library's
    Library,     // a call below autograd
    Autograd,    // a call as the program made it, which autograd records
    Dispatcher,  // any other call as the program made it
    Python,      // an operation that has no ATen form
    Data,        // one whose result depends on data
  };
  Kind kind;
  std::string name{};        // empty if it is that of its node
  std::vector<int> turns{};  // of the nodes that it computes or differentiates
  bool is_backward = false;
};

// In order, followed by those of the backward passes that its results may get.
std::vector<Launch> launches_of(const Plan& plan, const Graph& graph);

}  // namespace torchtrace
