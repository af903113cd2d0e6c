// Real bytecode without its encodings: no EXTENDED_ARG, inline caches or jump arithmetic, and each
// instruction carries its own position and handler.
#pragma once

#include <span>
#include <vector>

#include "bytecode/instruction.h"
#include "bytecode/opcodes.h"

namespace torchtrace {

// Jumps and handlers name their targets by index.
struct RawInstruction {
  const Opcode* opcode = nullptr;
  int arg = 0;
  int target = -1;
  int offset = 0;  // in bytes; ignored by `assemble`
  Position position{};
  Handler handler{};
};

std::vector<RawInstruction> disassemble(PyCodeObject* code);

// The arguments of `code.replace` that say what the code does: co_code, co_linetable, co_exceptiontable and
// co_stacksize. Each jump must go in its opcode's direction.
Ref assemble(std::span<const RawInstruction> instructions, int first_line);

// code.replace(**fields)
Ref replace_fields(PyCodeObject* code, PyObject* fields);

}  // namespace torchtrace
