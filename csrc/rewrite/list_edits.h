// Brings an outside list or deque to the state in which the trace left it.
#pragma once

#include <vector>

#include "trace/trace.h"

namespace torchtrace {

// They touch only what differs, so what another thread adds to or takes from the other end is not undone.
std::vector<Effect> edits_of(Trace& trace, List* list);

}  // namespace torchtrace
