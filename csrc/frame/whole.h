// Traces a call from start to end as one graph and runs none of it: the first half of torchtrace.export.
#pragma once

#include <span>

#include "frame/session.h"

namespace torchtrace {

// `arguments` are a function and its bound parameters. Changes to Python objects are left out, except those
// to `scratch`, the caller's own copies. The graph's stub belongs to `session`, which may be null.
// Returns a torchtrace._export.capture.Trace. Throws GraphBreakError.
Ref trace_whole(std::span<PyObject* const> arguments, std::span<PyObject* const> scratch, Session* session,
                bool reads_data, bool has_free_sizes);

}  // namespace torchtrace
