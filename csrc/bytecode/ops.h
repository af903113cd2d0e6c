// What the decoder, the verifier and the writer all need to know about each Op.
#pragma once

#include <optional>

#include "bytecode/instruction.h"
#include "bytecode/opcodes.h"

namespace torchtrace {

// The real opcode that does just what `op` does, with the same argument; null if this Python has none.
const Opcode* twin_of(Op op);
std::optional<Op> twin_of(const Opcode& opcode);

struct StackUse {
  int pops = 0;
  int pushes = 0;
};
StackUse stack_use(const Instruction& instruction, bool jumps);

}  // namespace torchtrace
