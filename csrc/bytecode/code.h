// A code object, decoded.
#pragma once

#include <vector>

#include "bytecode/instruction.h"
#include "python/ref.h"

namespace torchtrace {

struct Code {
  PyCodeObject* object = nullptr;  // owns this Code
  // A frame starts at the first, with its parameters bound and its free variables' cells in place.
  std::vector<Instruction> instructions;
  std::vector<Ref> local_names;  // parameters first, free variables last
  int free_count = 0;
  // Unreachable code is left out of `instructions`, as is a generator's handler that only turns StopIteration
  // into RuntimeError.

  // Positional and keyword-only parameters, *args and **kwargs.
  int parameter_count() const;
  bool has_flag(int flag) const { return (object->co_flags & flag) != 0; }
};

// Decodes on first use. The result lives as long as the code object.
const Code& decode(PyObject* code);

// How many items the instruction pushes less how many it pops, when it jumps or when it does not.
int stack_effect(const Instruction& instruction, bool jumps);

// Whether the next instruction can run after this one.
bool op_falls_through(Op op);

// "LoadAttr" for Op::LoadAttr.
const char* op_name(Op op);

}  // namespace torchtrace
