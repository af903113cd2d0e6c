// Writes a group as a kernel's program.
#pragma once

#include <utility>
#include <vector>

#include "fusion/grouping.h"
#include "targets/cpu/kernel.h"

namespace torchtrace::fusion {

struct GeneratedKernel {
  kernels::Kernel kernel;
  // Each pair is a result and an operand whose memory it could take, if nothing else needs the operand.
  std::vector<std::pair<BufferId, BufferId>> may_overwrite;
};

// Only the results that are `is_stored` reach memory.
GeneratedKernel generate_kernel(const Group& group, const std::vector<Buffer>& buffers,
                                const std::vector<bool>& is_stored);

}  // namespace torchtrace::fusion
