// A `class` statement inside traced code. The tracer needs a real type, so it makes a hollow one, and keeps
// the namespace itself. Eager makes a new class on each call, so neither it nor an instance can be rebuilt.
#pragma once

#include "trace/trace.h"

namespace torchtrace {

// Runs the current frame's instruction, if it is one that only such a statement has.
bool run_class_instruction(Trace& trace, const Instruction& instruction);

}  // namespace torchtrace
