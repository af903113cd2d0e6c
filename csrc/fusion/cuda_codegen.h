// Writes a group as a CUDA kernel.
#pragma once

#include <vector>

#include "fusion/grouping.h"
#include "targets/cuda/kernel.h"

namespace torchtrace::fusion {

// Only the results that are `is_stored` reach memory. Groups that do the same work on other buffers get the
// same code. It may assume conditions.
cuda::GeneratedKernel generate_cuda_kernel(const Group& group, const std::vector<Buffer>& buffers,
                                           const std::vector<bool>& is_stored);

}  // namespace torchtrace::fusion
