// A *tally* is a tensor of one float that the trace has only raised or scaled by numbers, as an optimizer
// does its step count. The guards can compute what reading it gives, so the graph needn't stop to find out.
#pragma once

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "trace/values/values.h"

namespace torchtrace {

// By the real tensor. A side exit needs them, since the graph has changed those tensors by then.
using TallyValues = std::unordered_map<PyObject*, double>;

class Tallies {
 public:
  explicit Tallies(Trace& trace) : trace_(trace) {}

  // A call that writes to a tensor is about to be recorded.
  void note_write(const std::string& name, const Args& args);
  // The float that the tensor holds. Null unless it is a tally.
  Value* read(Tensor* tensor);
  // For the end of the trace. It guards that no other input is written in a tally's memory.
  void finish();

  // The outside ones that were read.
  const Values& inputs() const { return inputs_; }

  std::unordered_set<SourceId> sources;  // what is computed from them
  // A number that is another on each call had to be a constant, or memory is shared. Late numbers do better.
  bool has_failed = false;

 private:
  struct Change {
    bool scales;
    Value* number;
  };
  struct Tally {
    Value* number = nullptr;  // before the changes; null while an outside one has not been read
    std::vector<Change> changes;
    int writes = 0;
  };

  Value* number_in(Value* operand) const;
  Value* first_number(Tensor* input);

  Trace& trace_;
  std::unordered_map<const Tensor*, Tally> tallies_;
  Values inputs_;
};

}  // namespace torchtrace
