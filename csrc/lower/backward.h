// A backward pass of the graph's own, written into the stretch that holds its forward.
#pragma once

#include <optional>

#include "lower/tape.h"

namespace torchtrace {

// The arguments of a target in torchtrace._fx.gradients.
struct BackwardCall {
  ir::ValueIds outputs;
  ir::ValueIds tangents;
  ir::ValueIds inputs;
  std::optional<ir::ValueIds> sums;  // if it accumulates: for each input, its `.grad` or -1
  bool retains = false;
  bool creates_graph = false;
};

// Gives each input's gradient, or -1 where that is added to its sum. Nothing, with the tape and its function
// as they were, if the pass goes beyond the tape.
std::optional<ir::ValueIds> append_backward(Tape& tape, const BackwardCall& call, NodeId node, Stores stores);

// The call that frees a leaf's `.grad`.
ir::Instruction dropping_gradient_of(ir::ValueId leaf, NodeId node);

}  // namespace torchtrace
