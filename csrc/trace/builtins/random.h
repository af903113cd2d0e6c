// Python's and NumPy's random numbers. The guards draw them from a copy of the generator, so they are inputs
// of the graph, and the rewritten code then draws them again from the generator itself.
#pragma once

#include "trace/trace.h"

namespace torchtrace {

// method(generator, *constants). Null if it has to be left to CPython.
Value* draw_number(Trace& trace, PyObject* method, const Args& args);

}  // namespace torchtrace
