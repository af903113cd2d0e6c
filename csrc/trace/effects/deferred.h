// Work that waits until the graph has run: output, and text that shows a tensor's data.
#pragma once

#include "trace/protocols/protocols.h"

namespace torchtrace {

// A copy that later changes don't reach. Null if showing the value would run the user's code.
Value* frozen(Trace& trace, Value* value);

// The string function(*args), made by the rewritten code. It can be joined to others, stored and printed;
// looking into it breaks the graph. Null if the call might fail, or can't wait.
Value* pending_text(Trace& trace, PyObject* function, Args args);
inline bool is_pending_text(Value* value) { return as<PendingText>(value) != nullptr; }

// Whether a filter turns some warning into an error. It is guarded.
bool can_warning_raise(Trace& trace);

// `objects` is a list of what the program's code can reach when the call in progress is made for real.
void share_with_listeners(Trace& trace, const Ref& objects);
// The step of the first deferred call whose listener shares an object with the traced code, or 0.
Step first_call_that_cannot_wait(const Trace& trace);

}  // namespace torchtrace
