// From real opcodes to Ops.
#pragma once

#include <span>
#include <vector>

#include "bytecode/raw.h"

namespace torchtrace {

// `raw` is the disassembly of `code`, which keeps the objects of the result alive.
std::vector<Instruction> translate(PyCodeObject* code, std::span<const RawInstruction> raw);

}  // namespace torchtrace
