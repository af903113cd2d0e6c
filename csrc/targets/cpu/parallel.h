// Shares work among PyTorch's threads.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <cstdint>
#include <stdexcept>

namespace torchtrace::kernels {

inline std::int64_t thread_count() {
  std::uint32_t count = 1;
  torch_get_num_threads(&count);
  return count;
}

// at::parallel_for is a template, and would need this file to be built with the very OpenMP that torch has.
template <typename Body>
void parallel_for(std::int64_t count, std::int64_t grain, Body body) {
  if (count <= grain) return body(0, count);
  const auto call = [](std::int64_t begin, std::int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  if (torch_parallel_for(0, count, grain, call, &body) != AOTI_TORCH_SUCCESS)
    throw std::runtime_error("a fused kernel failed on one of PyTorch's threads");
}

}  // namespace torchtrace::kernels
