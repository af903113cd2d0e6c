// Which of the frames that the hook is offered are worth tracing. A wrong guess costs time, never
// correctness.
#pragma once

#include <span>

#include "frame/session.h"

namespace torchtrace {

bool is_interesting(Site& site, PyObject* function, std::span<PyObject* const> parameters);

}  // namespace torchtrace
