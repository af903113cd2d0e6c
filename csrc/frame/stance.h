// What torch.compiler.set_stance has asked for.
#pragma once

#include <cstdint>

#include "python/ref.h"

namespace torchtrace {

struct Stance {
  // In the order of torchtrace._capture.stances.KINDS.
  enum class Kind : std::uint8_t { Default, ForceEager, EagerOnRecompile, FailOnRecompile, EagerThenCompile };
  Kind kind = Kind::Default;
  bool forces_backend = false;
};

// Cheap: used on every call.
Stance current_stance();

}  // namespace torchtrace
