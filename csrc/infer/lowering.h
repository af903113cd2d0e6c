// A torch-level call as dispatcher operators that can be run without Python.
#pragma once

#include <optional>

#include "ir/function.h"

namespace torchtrace {

// Each function's inputs are the call's operands, and its outputs the tensors of the Outcome, left to right.
struct Lowering {
  // What the Python binding called, as Eager instructions.
  ir::Function as_called;
  // What reached the kernels once composite operators were taken apart and autocast had cast, where that is
  // exactly equivalent.
  std::optional<ir::Function> decomposed;
};

}  // namespace torchtrace
