// In CPython no other thread comes between the read and the write of `count += 1` or `jobs.pop()`. Rewritten
// code reads before its graph and writes after it, so frame/recheck.h reads again, and the code keeps the GIL
// from there to its last effect. That can't help a graph that has already done something for good with what
// it read, nor effects that wait for a stream, and these keep such code from being made.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "trace/values/values.h"

namespace torchtrace {

// Somewhere outside that is written to. `fetch(*operands)` gives what is there.
struct WrittenPlace {
  PyObject* fetch;
  Values operands;
};

struct Updates {
  bool are_any = false;
  std::vector<WrittenPlace> overwritten;  // freeing a tensor releases the GIL, so what they hold has to wait
  Step first_output = 0;
  bool follow_output = false;
  // The updates that were read after a tensor operation: where, and what, unless it was absent.
  std::vector<std::pair<Step, SourceId>> late_reads;
  std::vector<SourceId> counters;  // the numbers that were read and then replaced
  Step first_counter = 0;          // where the first was replaced, if that was before any tensor operation
  Step first_operation = 0;
  // The backward passes that add to a `.grad` from outside, each with one such leaf.
  std::vector<std::pair<Step, const Tensor*>> accumulations;
};

// It is guarded.
bool is_beside_other_threads(Trace& trace);

// An item is about to be taken out of the container or iterator. Beside other threads, CPython does that.
void note_removal(Trace& trace, Value* container);
// `old` was read from outside, or is null.
void note_replacement(Trace& trace, Value* old);
// The key was looked up and found absent. `setdefault` and a defaultdict then store it in the same step.
void note_insertion(Trace& trace, Value* dict, Value* key);

// Where to stop, so that counters are raised before the graph starts; 0 if there is no need.
Step step_after_counters(Trace& trace);
// Where to stop, so that an update that comes with conditions starts a frame; 0 if there is no need. Once a
// graph has done something for good, a recheck that fails is too late.
Step step_of_guarded_update(Trace& trace);
// The output that must not be deferred, since an update comes after it; 0 if there is none.
Step step_of_output_before_update(Trace& trace);
// Autograd locks a `.grad` to add to it, so threads can share one, unless they also update its parameter.
// This is where to leave such a pass to autograd; 0 if there is no need.
Step step_of_shared_backward(Trace& trace);
// The names of the counters that must be variables, for a recheck to pass after they have changed.
std::vector<std::string> counters_to_vary(Trace& trace);

}  // namespace torchtrace
