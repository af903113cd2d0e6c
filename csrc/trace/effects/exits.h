// A graph may fail, or be interrupted, at any operation. Until it has done something that can't be taken
// back, its frames can just run again in CPython. From then on it has to be left where it stopped, as
// frame/side_exit.h describes, so the trace notes which tensors that would need.
#pragma once

#include <optional>
#include <vector>

#include "trace/values/frame.h"

namespace torchtrace {

class Trace;

// Makes a trace raise a graph's real exception, in place of the operation at which the graph stopped.
struct Failure {
  // How far the trace then follows the exception. ToHandler goes through those that only pass it on.
  enum class Pursuit : std::uint8_t { ToAnyHandler, ToHandler, ToEnd, None };
  // A frame that the exception has reached, for its traceback.
  struct Reached {
    const Frame* frame;
    int line;
    Values locals;
  };

  PyObject* exception;
  int turn;
  Pursuit pursuit = Pursuit::ToHandler;

  Value* raised = nullptr;
  Value* context = nullptr;  // the exception that was being handled, or None
  Step step = 0;
  std::vector<Reached> frames{};  // innermost first
};

class Exits {
 public:
  explicit Exits(Trace& trace) : trace_(trace) {}

  // Adds the node to the graph and gives it the next turn.
  NodeId add_operation(Node node, bool may_fail);
  // The next operation does something that must not be done twice.
  void commit() { first_committed_ = first_committed_.value_or(next_turn()); }
  // The turn of the first such operation.
  std::optional<int> first_committed() const { return first_committed_; }
  // The operation that was just added writes to some tensor, or draws random numbers.
  void note_effect();
  // An instruction starts that a check will go back to.
  void note_check_step();
  // Whether the frames could go on from the start of the current step, if the next operations failed.
  bool prepare_for_check();
  // For the end of the trace.
  void finish() { leave_try({}); }

  // The exception has come to the current frame.
  void note_unwinding(const Value* exception);
  bool is_failure(const Value* exception) const { return failure && failure->raised == exception; }

  std::optional<Failure> failure;
  std::vector<Step> check_steps;    // of the checks after the first commit
  int generators_with_cleanup = 0;  // that are suspended, and would run it when an exception drops them

 private:
  struct TryBlock {
    const Frame* frame = nullptr;
    int target = -1;
    bool operator==(const TryBlock&) const = default;
  };

  int next_turn() const { return static_cast<int>(nodes_.size()); }
  [[noreturn]] void raise_failure();
  void leave_try(TryBlock next);
  void keep_what_is_needed();
  bool can_frames_be_left() const;

  Trace& trace_;
  std::vector<NodeId> nodes_;  // by turn
  std::optional<int> first_committed_;
  TryBlock try_block_;
  int try_start_ = -1;

  // What the last search for needed tensors found. A long one serves for several turns.
  int searched_until_ = -1;
  int newest_needed_ = -1;
  bool is_all_rebuildable_ = true;

  Step last_effect_step_ = 0;
  std::vector<NodeId> at_check_step_;  // what the frames could reach at the start of the latest
  bool can_return_to_check_step_ = false;
};

// The nodes whose values the traced program can still reach, but for the operands of the instruction in
// progress.
std::vector<NodeId> nodes_at_hand(const Trace& trace);

}  // namespace torchtrace
