// Chooses what is computed at all, and for each call between its recipe and LibTorch's kernel.
#pragma once

#include <vector>

#include "fusion/grouping.h"

namespace torchtrace::fusion {

struct Selection {
  std::vector<Work> works;
  int fused_calls = 0;
};

Selection select_work(std::vector<Operation> operations, const std::vector<Buffer>& buffers,
                      c10::Device device);

}  // namespace torchtrace::fusion
