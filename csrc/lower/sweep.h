// Goes back over a tape as autograd's engine would, and writes the derivatives into a function.
#pragma once

#include <functional>
#include <map>

#include "lower/tape.h"

namespace torchtrace {

class Sweep {
 public:
  // Gives the target's value for one of the tape's.
  using Import = std::function<ir::ValueId(ir::ValueId)>;

  Sweep(const Tape& tape, ir::Function& target, Import import, bool creates_graph)
      : tape_(tape), target_(target), import_(std::move(import)), creates_graph_(creates_graph) {}

  void send(const Tape::Source& source, ir::ValueId gradient);
  // The sum of what has been sent there, or -1.
  ir::ValueId gradient_at(const Tape::Source& source) const;
  // Sends the entry's gradients on to the operands that are wanted. All that use its results must be done.
  void pass_through(int entry, const std::vector<bool>& wanted);

  ir::ValueId run(Chore chore, ir::ValueId first, const TensorMeta& second_meta, ir::ValueId second = -1);
  // The tensor that owns the memory, if the value is a view of just that.
  ir::ValueId unviewed(ir::ValueId id) const;

  // Of the graph, for the instructions. If it is -1, each has that of its operation.
  NodeId node = -1;

 private:
  ir::ValueIds append(const Derivative& derivative, std::span<const ir::ValueId> inputs);
  void conform(const Tape::Entry& entry, ir::ValueIds& tangents);

  const Tape& tape_;
  ir::Function& target_;
  Import import_;
  bool creates_graph_;
  NodeId current_node_ = -1;
  std::map<Tape::Source, ir::ValueId> gradients_;
};

// Thrown if some step can't be written.
struct NotDifferentiable : std::runtime_error {
  NotDifferentiable() : std::runtime_error("a step of a backward pass can't be recorded") {}
};

}  // namespace torchtrace
