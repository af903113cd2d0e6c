// How a graph is run, for all the inputs of one signature that meet some conditions.
//
// A plan is a prediction. Each tensor that LibTorch makes is checked against it, and from the first surprise
// on the remaining nodes are called through Python. Only fused and unused calls are taken on trust.
#pragma once

#include <memory>
#include <vector>

#include "lower/lower.h"
#include "ops/replacement.h"
#include "runtime/stretch.h"

namespace torchtrace {

struct Step {
  const ir::Instruction* instruction = nullptr;  // the first, if it is a stretch
  std::unique_ptr<const Stretch> stretch{};
  const Modes* modes = nullptr;             // that an exit expects, after code that could change them
  const ModeChange* mode_change = nullptr;  // that an exit makes
  bool takes_signals = false;               // of an exit
  bool is_brief = false;                    // giving up the GIL would cost about as much as running it
  // What only the exit before a stretch needs. That exit is also the way out if the stretch can't start.
  std::vector<ir::ValueId> released_at_start{};
  std::vector<ir::ValueId> released{};
  std::vector<int> released_cells{};
};

struct Plan {
  // Under the current modes, which must not be intercepted.
  Plan(const Script& script, Signature signature, LoweringOptions options,
       const StretchOptions& for_stretches);
  Plan(const Plan&) = delete;  // the steps point into it
  Plan& operator=(const Plan&) = delete;

  // Whether it is for these arguments. If so, `symbols` has their values.
  bool admits(std::span<PyObject* const> arguments, std::span<std::int64_t> symbols) const;

  Signature signature;
  Modes modes;
  bool differentiates;
  Lowered lowered;
  std::vector<Step> steps;
  KernelWatch assumed_kernels;  // of the operators that it may fuse, drop or call in another form
  int fused_operations = 0;     // ATen calls
  int kernels = 0;              // that those became
};

}  // namespace torchtrace
