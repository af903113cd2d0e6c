// Brings an outside list or deque from one state that it had in the trace to a later one.
#pragma once

#include <vector>

#include "trace/trace.h"

namespace torchtrace {

// They touch only what differs, so what another thread adds to or takes from the other end is not undone.
std::vector<Effect> edits_of(Trace& trace, List* list, std::span<Value* const> before,
                             std::span<Value* const> after);

}  // namespace torchtrace
