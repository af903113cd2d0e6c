// A schedule for a GPU, with its compiled kernels and the recordings of its launches.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <thread>
#include <vector>

#include "runtime/jobs.h"
#include "runtime/pieces.h"
#include "targets/cuda/graphs.h"
#include "targets/cuda/policy.h"

namespace torchtrace {

class GpuSchedule {
 public:
  // Starts compiling. With graphs, it needs the GIL.
  GpuSchedule(Schedule schedule, bool uses_own_layers, bool uses_graphs);

  const Schedule& schedule() const { return schedule_; }
  // Whether all its kernels can be launched.
  bool load();
  // Whether one of them never can.
  bool has_failed() const;
  // For one that stands in until the other is loaded. A recording would hardly be used, yet take memory.
  void record_only_if_failed(const GpuSchedule& other) { awaited_ = &other; }
  // Does the jobs, on a device that is current. Returns how many CUDA graphs it replayed.
  int run(JobRunner& runner, const cuda::OnDevice& device);

 private:
  struct Recording {
    std::vector<Pieces::Span> spans;
    std::vector<cuda::LaunchGraph> graphs;  // one for each
    std::vector<void*> addresses;           // of each buffer, or null if it is not pinned
  };

  const Recording* recording_for(JobRunner& runner);
  Recording record(JobRunner& runner, bool fixes_symbols);

  Schedule schedule_;
  std::vector<cuda::Program*> programs_;
  bool should_wait_;
  std::atomic<bool> is_loaded_ = false;
  const GpuSchedule* awaited_ = nullptr;
  cuda::GraphMemory* memory_;  // null without graphs
  // Only for the call that has the turn at that memory.
  cuda::GraphMemory::Share share_;
  cuda::RecordingPolicy policy_;
  std::thread::id last_thread_;
  std::array<std::optional<Recording>, cuda::RecordingPolicy::kMostRecordings> recordings_;
};

}  // namespace torchtrace
