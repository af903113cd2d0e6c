// A failure between two graphs, such as an interrupt or a backend's error, while the program's frames are
// stopped inside `with` and `try` blocks.
#pragma once

#include "trace/tracer.h"

namespace torchtrace {

// Raises `failure` inside the frames, so that their cleanup runs. An `except Exception` there doesn't see it,
// since eager would not have raised it. Returns only if the program has caught an interrupt or an exit.
Ref unwind(const Start& start, PyObject* state, const Ref& failure);

}  // namespace torchtrace
