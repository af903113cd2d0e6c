#include "runtime/plan.h"

#include <algorithm>
#include <ranges>

#include "optimize/passes.h"

namespace torchtrace {
namespace {

// For each step, the real values that it is the last to need. Inputs are kept: the caller holds them anyway.
void list_dying_values(const ir::Function& function, std::span<const std::span<const ir::Instruction>> runs,
                       const std::vector<bool>& escapes, std::vector<Step>& steps) {
  std::vector<int> last_step(function.values.size(), -1);
  for (int step = 0; step < std::ssize(runs); ++step) {
    for (const ir::Instruction& instruction : runs[step]) {
      const auto note = [&](ir::ValueId id) {
        if (id >= 0 && (escapes[id] || !instruction.is_in_stretch())) last_step[id] = step;
      };
      for_each_need(instruction, note);
      std::ranges::for_each(instruction.results, note);
    }
  }
  for (const ir::ValueId id : function.inputs) last_step[id] = -1;
  for (const ir::ValueId id : function.outputs) last_step[id] = -1;
  for (ir::ValueId id = 0; id < std::ssize(last_step); ++id) {
    if (last_step[id] >= 0) steps[last_step[id]].released.push_back(id);
  }
}

void list_dying_cells(const Lowered& lowered, NodeId output, std::vector<Step>& steps) {
  std::vector<Step*> exits;
  for (Step& step : steps) {
    if (step.instruction->kind == ir::Instruction::Kind::Exit) exits.push_back(&step);
  }
  for (int cell = 0; cell < std::ssize(lowered.last_use_of_cell); ++cell) {
    const NodeId last_use = lowered.last_use_of_cell[cell];
    const auto later = std::ranges::upper_bound(exits, last_use, {},
                                                [](const Step* exit) { return exit->instruction->node; });
    if (last_use < output && later != exits.begin()) later[-1]->released_cells.push_back(cell);
  }
}

void watch_kernels(const ir::Function& function, KernelWatch& watch) {
  for (const ir::Instruction& instruction : function.instructions) {
    if (instruction.segment) {
      watch_kernels(instruction.segment->backward, watch);
    } else if (instruction.is_in_stretch() && instruction.call->facts->is_aten) {
      watch.add(instruction.call->op, device_of(function, instruction).type());
    }
  }
}

bool is_brief(const Schedule& stretch) {
  constexpr std::int64_t kFewElements = 4096;
  const auto is_few = [](const Size& count) { return count.is_constant() && count.hint() <= kFewElements; };
  return stretch.device.is_cpu() && std::ranges::all_of(stretch.buffers, is_few, &fusion::Buffer::extent) &&
         std::ranges::all_of(stretch.jobs, [&](const Job& job) {
           const auto* kernel = std::get_if<kernels::Kernel>(&job.work);
           return kernel != nullptr ? is_few(kernel->geometry.count) : job.product.has_value();
         });
}

}  // namespace

Plan::Plan(const Script& script, Signature inputs, LoweringOptions options,
           const StretchOptions& for_stretches)
    : signature(std::move(inputs)),
      modes(current_modes()),
      differentiates(options.differentiates),
      lowered(lower(script, signature, options)) {
  ir::Function& function = lowered.function;
  watch_kernels(function, assumed_kernels);
  optimize(function);

  const std::vector<std::span<const ir::Instruction>> runs = split_into_steps(function);
  for (const auto& run : runs) steps.push_back({run.data()});
  const std::vector<bool> escapes = find_escaping(function);
  list_dying_values(function, runs, escapes, steps);
  list_dying_cells(lowered, script.output, steps);

  Assumptions assumed;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    Step& step = steps[i];
    if (const auto found = lowered.modes_after.find(step.instruction->node);
        found != lowered.modes_after.end())
      step.modes = &found->second;
    if (const auto found = lowered.modes_set_after.find(step.instruction->node);
        found != lowered.modes_set_after.end())
      step.mode_change = &found->second;
    step.takes_signals = step.instruction->kind == ir::Instruction::Kind::Exit &&
                         lowered.signals_after.contains(step.instruction->node);
    step.is_brief = step.instruction->kind != ir::Instruction::Kind::Eager;
    if (!step.instruction->is_in_stretch()) continue;
    step.stretch = std::make_unique<Stretch>(function, runs[i], escapes, step.released, for_stretches);
    const Schedule& schedule = step.stretch->schedule();
    step.is_brief = is_brief(schedule);
    fused_operations += schedule.fused_calls;
    kernels += schedule.kernel_count;
    // Python may yet take over from the exit before it. Only cached casts can lie between.
    for (Step& earlier : std::span(steps).first(i) | std::views::reverse) {
      std::ranges::copy(std::exchange(earlier.released, {}), std::back_inserter(step.released_at_start));
      if (earlier.instruction->kind == ir::Instruction::Kind::Eager) continue;
      step.released_cells = std::exchange(earlier.released_cells, {});
      break;
    }
  }
  std::ranges::copy(assumed.conditions, std::back_inserter(lowered.conditions));
}

bool Plan::admits(std::span<PyObject* const> arguments, std::span<std::int64_t> symbols) const {
  return signature.bind(arguments, symbols) &&
         std::ranges::all_of(lowered.conditions,
                             [&](const Condition& each) { return each.holds_at(symbols); });
}

}  // namespace torchtrace
