// Calling what a backend made of a graph, and finding out what a failure inside it leaves to do.
#pragma once

#include <span>
#include <vector>

#include "graph/stoppage.h"
#include "torch/function_modes.h"
#include "trace/trace.h"

namespace torchtrace {

// A graph that raises has skipped the effects and handlers of the Python around it.
struct GraphFailure {
  enum class Remedy : std::uint8_t {
    RunInPython,  // it has changed nothing, and CPython will fail in the same place, with the true traceback
    SideExit,     // see side_exit.h
    None,         // the error is the backend's own, or nobody knows how far the graph came
  };
  Remedy remedy = Remedy::None;
  Ref exception;
  Ref own_traceback;  // as it left the graph
  std::unique_ptr<Stoppage> stoppage{};
  bool is_reversible = false;           // all that it has done is to draw random numbers
  std::optional<RandomState> random{};  // as it was before the graph
  TallyValues tallies{};                // likewise
  int check_step = 0;                   // if it is a check that failed
  bool has_guessed_wrong = false;
};

// Of the exception that just left rewritten code; null unless that came from its graph.
std::unique_ptr<GraphFailure> take_graph_failure();
// For rewritten code that has changed nothing yet: has its frames run in CPython instead.
[[noreturn]] void leave_frame_to_python();

class GraphCall {
 public:
  explicit GraphCall(const Trace& trace);

  // What a graph runs under. The trace has inlined the handlers of __torch_function__.
  class Setting {
   public:
    explicit Setting(const GraphCall& call);

   private:
    std::optional<FunctionModesSuspended> no_modes_;
    std::optional<SubclassesDisabled> plain_tensors_;
  };

  // After a failure the modes are as they were before.
  Ref run(PyObject* compiled, const Graph& graph, std::span<PyObject* const> inputs) const;

  // Has the frames run in CPython instead, by throwing, unless the graph has done something for good.
  void discard_if_possible() const;

  std::size_t input_count() const { return input_count_; }
  // The positions of the inputs that the graph writes to.
  const std::vector<int>& written() const { return written_; }

 private:
  std::vector<Ref> versions_of_written(std::span<PyObject* const> inputs) const;
  bool has_left_inputs_alone(PyObject* compiled, std::span<PyObject* const> inputs,
                             std::span<const Ref> versions) const;
  void choose_remedy(GraphFailure& failure, const Graph& graph, std::span<PyObject* const> inputs) const;
  std::optional<Node> find_failing_node(const Graph& graph, std::span<PyObject* const> inputs,
                                        int last_turn) const;

  std::size_t input_count_;
  std::vector<int> written_;
  std::vector<int> tallies_;
  std::optional<int> first_committed_;
  bool has_unseen_writes_;
  bool has_other_effects_;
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

}  // namespace torchtrace
