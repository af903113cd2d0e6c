#include "runtime/launches.h"

#include <algorithm>
#include <ranges>

#include "runtime/plan.h"

namespace torchtrace {
namespace {

Launch launch_of(const Job& job, const Graph& graph) {
  Launch launch = {Launch::Kind::Fused};
  if (const auto* call = std::get_if<fusion::LibraryCall>(&job.work)) {
    launch = {job.product || job.attention || job.cpu_layer ? Launch::Kind::Layer : Launch::Kind::Library,
              call->call().facts->name};
  } else if (const auto* kernel = std::get_if<kernels::Kernel>(&job.work)) {
    launch.name = kernel->name;
  } else {
    launch.name = std::get<cuda::GeneratedKernel>(job.work).title;
  }
  for (const ir::Instruction* instruction : job.instructions) {
    launch.is_backward |= instruction->differentiated >= 0;
    const NodeId node = instruction->differentiated >= 0 ? instruction->differentiated : instruction->node;
    if (node >= 0 && std::ranges::count(launch.turns, graph[node].exit.turn) == 0)
      launch.turns.push_back(graph[node].exit.turn);
  }
  return launch;
}

void add_jobs(const Stretch& stretch, const Graph& graph, std::vector<Launch>& launches) {
  for (const Job& job : stretch.schedule().jobs) {
    const auto* call = std::get_if<fusion::LibraryCall>(&job.work);
    const bool computes = call == nullptr || (call->call().facts->is_aten && !call->unless);
    if (computes) launches.push_back(launch_of(job, graph));
  }
}

Launch launch_of(const ir::Function& function, const ir::Instruction& instruction, const Graph& graph) {
  const std::vector<int> turns = {graph[instruction.node].exit.turn};
  if (instruction.kind == ir::Instruction::Kind::Python) return {Launch::Kind::Python, "", turns};
  const auto has_history = [&](ir::ValueId id) {
    return id >= 0 && !function.values[id].is_number && function.meta(id).requires_grad;
  };
  const bool is_recorded =
      instruction.has_grad_mode &&
      std::ranges::any_of(instruction.results.empty() || instruction.results[0] < 0 ? instruction.operands
                                                                                    : instruction.results,
                          has_history);
  return {is_recorded ? Launch::Kind::Autograd : Launch::Kind::Dispatcher, instruction.call->facts->name,
          turns};
}

}  // namespace

std::vector<Launch> launches_of(const Plan& plan, const Graph& graph) {
  std::vector<Launch> launches;
  for (const Step& step : plan.steps) {
    const ir::Instruction& first = *step.instruction;
    const bool is_python = first.kind == ir::Instruction::Kind::Python;
    if (step.stretch) {
      add_jobs(*step.stretch, graph, launches);
    } else if (first.kind == ir::Instruction::Kind::Eager ||
               (is_python && !graph[first.node].effects.sets_mode)) {
      launches.push_back(launch_of(plan.lowered.function, first, graph));
    }
  }
  for (const Step& step : plan.steps | std::views::reverse) {
    if (!step.stretch) continue;
    for (const auto& segment : step.stretch->segments() | std::views::reverse) {
      const std::size_t count = launches.size();
      if (const Stretch* backward = segment->backward()) add_jobs(*backward, graph, launches);
      for (Launch& launch : std::span(launches).subspan(count)) launch.is_backward = true;
    }
  }
  return launches;
}

}  // namespace torchtrace
