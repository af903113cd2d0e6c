// A stretch that is ready to run. Running it needs no GIL.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "runtime/gpu_schedule.h"
#include "runtime/segment_node.h"

namespace torchtrace {

// Makes the call through the dispatcher, on real values.
void call_operator(const ir::Instruction& instruction, Registers registers, Stack& stack);

// Why a stretch can't start. It has then done nothing.
enum class Obstacle : std::uint8_t { None, Layout, Overlap, Number };

struct StretchHooks {
  c10::function_ref<void()> on_start;  // once it is sure to
  OnMisprediction on_misprediction;
};

struct StretchResult {
  Obstacle obstacle = Obstacle::None;
  int kernels = 0;  // fused ones
  int replays = 0;  // of CUDA graphs
};

struct StretchOptions {
  bool uses_cuda_graphs = false;
  std::shared_ptr<BackwardAccount> account{};  // for its segments
};

class Stretch {
 public:
  // `escapes` and `dying` are as for make_dataflow and make_schedule. It may assume conditions, and points
  // into the function.
  Stretch(const ir::Function& function, std::span<const ir::Instruction> instructions,
          const std::vector<bool>& escapes, std::vector<ir::ValueId>& dying, const StretchOptions& options);

  const Schedule& schedule() const { return on_cpu_ ? *on_cpu_ : on_gpu_->schedule(); }
  std::span<const std::shared_ptr<const CompiledSegment>> segments() const { return segments_; }
  StretchResult run(Registers registers, StretchHooks hooks) const;

 private:
  std::vector<std::shared_ptr<const CompiledSegment>> segments_;
  std::optional<Schedule> on_cpu_;
  std::unique_ptr<GpuSchedule> on_gpu_;
  std::unique_ptr<GpuSchedule> until_compiled_;  // of library calls alone
};

}  // namespace torchtrace
