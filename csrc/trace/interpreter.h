// The symbolic interpreter: one loop for root frames, inlined calls and generators.
#pragma once

#include <span>

#include "trace/protocols/protocols.h"

namespace torchtrace {

// The trace has come to the step at which it was told to stop; Trace::frame is about to run it.
struct Stop {};

// Makes a frame the current one. `is_direct`: see call().
void enter(Trace& trace, Frame& frame, bool is_direct);

// Runs the current frame until it returns or yields, then makes its caller current again.
// `thrown` is an exception to raise first, at the instruction in progress.
Resumption run(Trace& trace, Value* thrown = nullptr);

}  // namespace torchtrace
