// A module's constructor only makes parameters, each with a graph break, so the hook leaves it alone.
#pragma once

#include <span>

#include "python/ref.h"

namespace torchtrace {

// `parameters` are those of a FrameHandler.
bool is_module_constructor(PyObject* function, std::span<PyObject* const> parameters);
// Makes the call again, with nothing captured in it or in its callees.
Ref call_uncaptured(PyObject* function, std::span<PyObject* const> parameters);

}  // namespace torchtrace
