// A dataflow made ready to run: kernels and library calls in order, and a place for each buffer.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "fusion/flattener.h"
#include "targets/cpu/kernel.h"

namespace torchtrace::fusion {

struct Placement {
  enum class Kind : std::uint8_t {
    Arena,      // at `offset` in the memory that the thread keeps
    Allocated,  // in a new tensor
    Inherited,  // over the operand `donor`, which is not needed again
  };
  Kind kind;
  BufferId buffer;
  std::int64_t offset = 0;
  BufferId donor = -1;
};

struct Job {
  std::variant<kernels::Kernel, LibraryCall> work;
  std::optional<c10::OperatorHandle> out_overload{};  // set if a library call's results are placed for it
  std::vector<Placement> placements{};                // before the work
  std::vector<int> released{};                        // holders, after it
};

struct Schedule {
  std::vector<Buffer> buffers;
  std::vector<Job> jobs;
  Epilogue epilogue;

  std::vector<BufferId> inputs{};  // tensors and numbers
  // Memory outside the arena belongs to a tensor. For each buffer, which one; otherwise -1.
  std::vector<int> holders{};
  int holder_count = 0;
  std::int64_t arena_bytes = 0;

  int fused_calls = 0;
  int kernel_count = 0;
};

Schedule make_schedule(Dataflow flow);

}  // namespace torchtrace::fusion
