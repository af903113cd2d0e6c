// Computes on the CPU what PyTorch's CUDA kernels would.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace simulated_gpu {

// Replaces the arguments, which are on the CPU, by the results. One that is None is left uncomputed.
void compute(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace simulated_gpu
