// Real values for nodes, computed while tracing on copies, with no effect on the program.
#pragma once

#include <map>

#include "graph/graph.h"
#include "infer/inference.h"
#include "trace/values/values.h"

namespace torchtrace {

// A trace makes up the numbers and sizes that depend on data. If an operation then rejects them, it is done
// again with those of the call in hand. They are kept, by node, for the traces of side exits.
struct RealExamples {
  std::map<NodeId, Ref> numbers;
  std::map<NodeId, std::shared_ptr<const Inference>> inferences;
};

// Runs the graph as far as it has been traced.
class Preview {
 public:
  // The values of the nodes that the call uses, left to right. Nothing if the graph can't be run.
  std::optional<std::vector<Ref>> operands_of(Trace& trace, const Node& call);

 private:
  bool catch_up(Trace& trace, const Node& call);

  std::vector<Ref> values_;  // of the nodes that have run, while the trace can still reach them
  std::size_t written_count_ = 0;
  bool has_failed_ = false;
};

// What the next node, a call that returns numbers, gives on this call. Null unless real examples are wanted.
Ref real_result_of(Trace& trace, const Node& call);

// A *literal* is a small tensor that constants alone have made, and so a constant too. Modules also keep
// settings in buffers of one element. Those count as constants, with a guard, until they are seen to change.
bool is_setting_in_buffer(const Trace& trace, const Tensor* tensor);
bool is_literal(const Trace& trace, const Tensor* tensor);
// Null for any other tensor.
Ref value_of_literal(Trace& trace, Tensor* tensor);

}  // namespace torchtrace
