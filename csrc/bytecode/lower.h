// From Ops to the real opcodes of a stand-in function.
#pragma once

#include <span>
#include <vector>

#include "bytecode/raw.h"

namespace torchtrace {

struct LoweredCode {
  std::vector<RawInstruction> instructions;
  Ref constants;  // a list
  Ref names;      // a list
};

// The stand-in has the original's local variables and `added_count` more, which `instructions` number after
// the original's. The first of these is kept for `lower` itself. Verifies the instructions first.
LoweredCode lower(PyCodeObject* original, int added_count, std::span<const Instruction> instructions);

}  // namespace torchtrace
