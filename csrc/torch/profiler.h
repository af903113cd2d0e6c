// Named ranges in torch.profiler's traces, and the time that graphs take.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <string>

namespace torchtrace {

// Lasts as long as this object. While nothing is profiling, it costs one check.
class ProfilerRange {
 public:
  explicit ProfilerRange(const std::string& name);

 private:
  std::shared_ptr<void> record_;
};

// Adds the seconds that it lives to a total. Unless timing is on, it costs one check.
class GraphTimer {
 public:
  static inline std::atomic<bool> is_on = false;

  explicit GraphTimer(std::atomic<double>& total)
      : total_(is_on.load(std::memory_order_relaxed) ? &total : nullptr) {
    if (total_ != nullptr) start_ = std::chrono::steady_clock::now();
  }
  ~GraphTimer() {
    if (total_ != nullptr)
      *total_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }
  GraphTimer(const GraphTimer&) = delete;
  GraphTimer& operator=(const GraphTimer&) = delete;

  bool is_running() const { return total_ != nullptr; }

 private:
  std::atomic<double>* total_;
  std::chrono::steady_clock::time_point start_;
};

// Whether a profiler, or anything else, is told of ranges on this thread.
bool is_profiling();

}  // namespace torchtrace
