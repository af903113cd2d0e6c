// Each file of this folder adds its own functions and types to the extension module.
#pragma once

#include "python/ref.h"

namespace torchtrace {

// A file defines `const Binding binding(bind_something);` to be called when the module is made.
struct Binding {
  explicit Binding(void (*bind)(PyObject* module));
};

}  // namespace torchtrace
