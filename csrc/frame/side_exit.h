// Leaves a graph where it stopped, without doing any of its work twice.
//
// None of the Python around the graph has been done yet, so tracing again finds the same operations. That
// trace raises the graph's exception at the operation that failed, and stops at the first handler. It is
// rewritten like any other, and run on the tensors that the graph left behind.
#pragma once

#include <span>

#include "frame/graph_call.h"
#include "frame/session.h"

namespace torchtrace {

// What is still to do once the effects have been applied: `continuation(state)`.
struct RestOfCall {
  Ref continuation;  // null if the function has returned `state`
  Ref state;
};

// Throws what the function raises. Nothing, with nothing done, if the trace doesn't come to that operation.
std::optional<RestOfCall> take_side_exit(const Site& site, const Entry& entry, PyObject* options,
                                         std::span<PyObject* const> arguments, GraphFailure& failure);

}  // namespace torchtrace
