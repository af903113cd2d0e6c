// The __torch_function__ protocol. The handlers of modes and tensor subclasses are inlined, so the graph
// holds only the operations that they come down to.
#pragma once

#include "trace/protocols/protocols.h"

namespace torchtrace {

// Reads the modes that are active around the call.
void read_function_modes(Trace& trace);
// Adds the effects that leave the thread's state as the traced code has it now.
void write_function_modes(Trace& trace);

// Whether a mode, or a subclass among the arguments, would get a torch call.
bool is_overridden(Trace& trace, const Args& args);
// Calls the handlers, for a torch function written in C. Those in Python do so by themselves.
Value* call_handlers(Trace& trace, PyObject* callee, const Args& args);
// The same for what is not an operation, but that modes see too. Null for any other callee.
Value* call_seen_by_modes(Trace& trace, Value* callee, const Args& args);

// Whether a handler might see what a guard or a deferred call does with the tensor.
bool may_be_handled(Trace& trace, Tensor* tensor);

}  // namespace torchtrace
