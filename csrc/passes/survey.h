// Finds out what each node of a graph does, for the passes. It runs nothing on real data.
#pragma once

#include <optional>

#include "passes/behavior.h"

namespace torchtrace {

// A value as somebody recorded it. Symbolic sizes are in the description and their hints in `tensor`;
// a tensor of static sizes needs no description.
struct RecordedValue {
  ValueFacts facts;
  std::optional<TensorMeta> tensor{};
  Ref number{};
};

// Knows more of a graph than the IR holds. This base class knows nothing, and fears the worst.
class Witness {
 public:
  Witness() = default;
  Witness(const Witness&) = delete;
  Witness& operator=(const Witness&) = delete;
  virtual ~Witness() = default;

  // Overrides the node's own metadata.
  virtual std::optional<RecordedValue> recorded_value(NodeId /*id*/) { return std::nullopt; }
  // For a value that is neither recorded nor inferred.
  virtual bool is_surely_tensor(NodeId /*id*/) { return false; }
  // For a call that can't be inferred: all that it may do, whatever its operands. Nothing for an unknown one.
  virtual std::optional<Behavior> guess(NodeId /*id*/) { return std::nullopt; }
};

// Assumes that the graph will start under the current modes.
Behaviors survey(const Graph& graph, Witness& witness);

}  // namespace torchtrace
