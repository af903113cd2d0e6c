// A stretch made ready to run: kernels and library calls in order, and a place for each buffer.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "fusion/dataflow.h"
#include "runtime/attention.h"
#include "runtime/cpu_layers.h"
#include "runtime/products.h"
#include "targets/cpu/kernel.h"
#include "targets/cuda/kernel.h"

namespace torchtrace {

// Memory that holds one buffer, or several of which each overwrites the one before.
struct Block {
  Size bytes;
  int slot = -1;                            // where it lies in the arena, on a call for which that has room
  const TensorMeta* exported_as = nullptr;  // if it is made as the tensor that the caller gets
};

struct Placement {
  fusion::BufferId buffer;
  fusion::BufferId donor = -1;  // the operand whose block it takes over, if any
};

struct Job {
  std::variant<kernels::Kernel, cuda::GeneratedKernel, fusion::LibraryCall> work;
  std::optional<c10::OperatorHandle> out_overload{};  // set if a library call's results are placed for it
  std::optional<ProductOperands> product{};           // set if our own kernel may be able to do the call
  std::optional<AttentionOperands> attention{};       // likewise
  CpuLayer cpu_layer{};                               // likewise
  const cuda::Program* layer = nullptr;               // that kernel, on a GPU
  std::vector<Placement> placements{};                // before the work
  std::vector<int> released_blocks{};                 // after it
  std::vector<ir::ValueId> released_values{};
  std::vector<const ir::Instruction*> instructions{};  // that it computes
};

// The CUDA kernel of our own that may stand in for a job's library call.
std::optional<cuda::Code> layer_code(const Job& job);

struct Schedule {
  c10::Device device;
  std::vector<fusion::Buffer> buffers;
  std::vector<Job> jobs;
  fusion::Epilogue epilogue;

  std::vector<fusion::BufferId> inputs{};  // tensors and numbers
  bool stores_outside = false;
  std::vector<int> block_of{};  // each buffer that is made; otherwise -1
  std::vector<Block> blocks{};
  Sizes slots{};  // in bytes

  int fused_calls = 0;
  int kernel_count = 0;
};

// `dying` are the real values that nothing needs after the stretch. Those that a job can release are taken
// out. It may assume conditions.
Schedule make_schedule(fusion::Dataflow flow, std::vector<ir::ValueId>& dying);

}  // namespace torchtrace
