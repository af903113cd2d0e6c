#include "torch/profiler.h"

#include <ATen/record_function.h>

namespace torchtrace {

ProfilerRange::ProfilerRange(const std::string& name) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
  if (!callbacks) return;
  const auto record = std::make_shared<at::RecordFunction>(std::move(*callbacks));
  record->before(std::string_view(name));
  record_ = record;
}

bool is_profiling() { return at::hasCallbacks(); }

}  // namespace torchtrace
