// What the passes must know of a node beyond its call. tensor/survey.h finds it out.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace torchtrace {

struct ValueFacts {
  // Other covers tuples, floats, None, and whatever is not known to be a tensor or an integer.
  enum class Kind : std::uint8_t { Other, Tensor, Integer };
  Kind kind = Kind::Other;
  // Equal for values that a compiler treats alike: a tensor's metadata, a size's formula. Empty if unknown.
  std::string description{};
  bool may_require_grad = false;
};

struct Behavior {
  ValueFacts value{};
  // A node that sets a mode keeps its place among all the others, as does one that is opaque.
  Effects effects{};
  bool is_opaque = false;           // it may have effects that are not listed here
  bool leaks_operands = false;      // it may keep them, or return memory from elsewhere
  bool changes_metadata = false;    // of what it writes to, as unsqueeze_ does
  bool depends_on_context = false;  // it would be compiled wrongly in a subgraph
  bool may_return_operand = false;  // one of `aliased` itself, as x.contiguous() may
  std::vector<NodeId> aliased{};    // the operands whose memory its value may share
  std::vector<NodeId> written{};    // the operands whose data or metadata it may change
  int mode = 0;                     // equal for nodes that run under the same grad and autocast modes

  bool is_barrier() const { return is_opaque || effects.sets_mode; }
};

// One for each node of a graph.
using Behaviors = std::vector<Behavior>;

}  // namespace torchtrace
