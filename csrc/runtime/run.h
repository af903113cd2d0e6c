// One call of a native graph. Calls share nothing that they write, so any number may run at once.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "runtime/plan.h"

namespace torchtrace {

// Why a call left its plan.
struct Fallback {
  enum class Cause : std::uint8_t {
    Program,  // it did something that no plan could foresee
    Overlap,  // it writes to a tensor that shares memory with another
    Fault,    // of ours
  };
  Cause cause;
  std::string reason;
};

struct RunResult {
  Ref value;
  std::optional<Fallback> fallback{};
  int kernels_run = 0;
  int replays = 0;
};

// The plan must have admitted the arguments, with these symbols. `frozen` may be null.
RunResult run_plan(const Script& script, const Plan& plan, std::span<PyObject* const> arguments,
                   SymbolValues symbols, FrozenWeights* frozen);

}  // namespace torchtrace
