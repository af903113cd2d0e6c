// A signal that comes while a graph runs has to wait. Until the rewritten code has applied the effects and
// rebuilt the frames, its exception would skip their `finally` blocks and leave the graph's modes set.
#pragma once

#include <utility>

#include "python/ref.h"

namespace torchtrace {

// Lives for one run of rewritten code.
class InterruptHolder {
 public:
  InterruptHolder();
  ~InterruptHolder() { innermost_ = outer_; }
  InterruptHolder(const InterruptHolder&) = delete;
  InterruptHolder& operator=(const InterruptHolder&) = delete;

  // Runs the handlers of signals that have come, and keeps their exception in this thread's innermost holder.
  static void hold_any();
  // Throws what that holder has, if anything.
  static void raise_held();

  // Null if there is none.
  Ref take() { return std::exchange(exception_, {}); }

 private:
  InterruptHolder*& innermost_;
  InterruptHolder* outer_;
  Ref exception_;
};

}  // namespace torchtrace
