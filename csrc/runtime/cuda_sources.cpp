#include "runtime/cuda_sources.h"

#include <algorithm>

#include "ir/text.h"
#include "runtime/schedule.h"

namespace torchtrace {

std::vector<std::string> cuda_sources(const std::string& text) {
  const ir::Function function = ir::parse(text);
  const std::vector<bool> escapes = find_escaping(function);
  const Assumptions assumed;
  std::vector<std::string> sources;
  for (const std::span<const ir::Instruction> step : split_into_steps(function)) {
    if (!step[0].is_in_stretch()) continue;
    std::vector<ir::ValueId> dying;
    const Schedule schedule =
        make_schedule(make_dataflow(function, step, escapes, fusion::Recipes::Written), dying);
    for (const Job& job : schedule.jobs) {
      const auto* kernel = std::get_if<cuda::GeneratedKernel>(&job.work);
      const std::optional<cuda::Code> code = kernel != nullptr ? kernel->code : layer_code(job);
      if (code) sources.push_back(code->whole());
    }
  }
  return sources;
}

}  // namespace torchtrace
