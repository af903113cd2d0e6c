// An executor as a Python callable.
#pragma once

#include "runtime/executor.h"

namespace torchtrace {

// It takes the graph's inputs by position, and its attributes are the executor's account.
Ref make_callable(Executor executor);

// Null unless the object is such a callable.
const Executor* executor_of(PyObject* object);

}  // namespace torchtrace
