// CPython offers the GIL to other threads after each call instruction, but not after a subscript.
#pragma once

#include "python/ref.h"

namespace torchtrace {

// `caller[function, arguments, keywords]` makes a call. The arguments are a tuple, and `keywords` is None or
// a tuple that names the last of them.
PyObject* subscript_caller();

}  // namespace torchtrace
