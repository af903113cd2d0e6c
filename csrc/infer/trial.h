// Runs an operator's real kernel on made-up data, to see what it returns for dataless arguments.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ops/operators.h"

namespace torchtrace {

using Shape = std::vector<std::int64_t>;

// How many elements of memory the call's tensors span.
std::int64_t footprint(const OperatorCall& call);

// At full size. Returns dataless results, resizes arguments as the kernel did, and throws what it throws.
Stack run_on_scratch(const OperatorCall& call);

// With no dimension longer than 2, which is enough to learn dtypes and the order of strides; `shapes` gives
// the real sizes of the results. Nothing if the kernel throws or its layout can't be scaled back up.
std::optional<Stack> run_on_miniatures(const OperatorCall& call, const std::vector<Shape>& shapes);

// Whether the kernel accepts these dtypes and options, tried with one element in each tensor.
bool runs_on_single_elements(const OperatorCall& call, const Stack& results);

// Gives an out= argument the layout of the result that it is to hold, unless it has the right sizes.
void resize_out(const at::Tensor& out, const at::Tensor& result);

}  // namespace torchtrace
