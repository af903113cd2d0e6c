// Named ranges in torch.profiler's traces.
#pragma once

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

// Whether a profiler, or anything else, is told of ranges on this thread.
bool is_profiling();

}  // namespace torchtrace
