// What would happen to an exception that was raised at a frame's instruction in progress.
#pragma once

#include "trace/values/frame.h"

namespace torchtrace {

enum class HandlerKind : std::uint8_t {
  Passing,  // it always raises again and reads no variable: CPython's own tidying, or no_grad's __exit__
  With,
  Try,
};

// Of the handler that the frame's instruction has, or of one around that.
HandlerKind kind_of(const Frame& frame, const Handler& handler);

// The innermost handler of the frame that does more than pass an exception on, if any.
Handler acting_handler(const Frame& frame);
// The innermost `try` with an `except` whose body the frame is in, if any.
Handler catching_handler(const Frame& frame);

// Whether closing the frame's generator may run some of its code, which `except IndexError` would not.
bool acts_on_close(const Frame& frame);

}  // namespace torchtrace
