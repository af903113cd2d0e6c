// The Python functions of ints that sizes with symbols can follow.
#pragma once

#include <optional>
#include <span>

#include "python/ref.h"
#include "sizes/size.h"

namespace torchtrace {

// The function that a graph calls in its place, which also takes PyTorch's own symbols. Null for any other.
PyObject* symbolic_form(PyObject* function);

// function(*operands), if it has a symbolic form. It may assume conditions.
std::optional<Size> apply_to_sizes(PyObject* function, std::span<const Size> operands);

// The built-in function that computes the operation.
PyObject* function_for(SizeOp op);

}  // namespace torchtrace
