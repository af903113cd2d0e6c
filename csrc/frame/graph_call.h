// Calling what a backend made of a graph, so that a failure inside it can be taken back.
#pragma once

#include <span>
#include <vector>

#include "torch/tensors.h"
#include "trace/trace.h"

namespace torchtrace {

// A graph that raises has skipped the effects and handlers of the Python around it. So what it did is undone,
// and the frame is run again in CPython, which fails in the same place with everything as it is in eager.
class GraphCall {
 public:
  GraphCall(const Recording& recording, const Modes& modes);

  Ref run(PyObject* compiled, const Graph& graph, std::span<PyObject* const> inputs) const;

  std::size_t input_count() const { return input_count_; }
  // The positions of the inputs that the graph writes to.
  const std::vector<int>& written() const { return written_; }

 private:
  std::size_t input_count_;
  std::vector<int> written_;
  std::size_t saved_count_;  // the first of `written_` that are copied before each call
  bool has_unseen_writes_;
  bool is_random_;
  bool has_subclass_inputs_;
  Modes modes_;
};

// Puts back the random state and the modes, for code that may run a graph which the program has not called
// yet.
class Isolation {
 public:
  Isolation() = default;
  Isolation(const Isolation&) = delete;
  Isolation& operator=(const Isolation&) = delete;
  ~Isolation() { random_.restore(); }

 private:
  RandomState random_;
  ModesKept modes_;
};

enum class GraphFailure : std::uint8_t { None, Undone, Final };

// Whether the exception that just left rewritten code came from its graph, and if that run has been undone.
GraphFailure take_graph_failure();

}  // namespace torchtrace
