// A frame of the symbolic interpreter.
#pragma once

#include <memory>

#include "bytecode/code.h"
#include "trace/values/values.h"

namespace torchtrace {

// Whose code a frame runs. In the order of torchtrace._tracing.rules.Owner.
enum class Owner : std::uint8_t {
  User,
  Plumbing,  // what lies between the call of a module and its forward: left out of stack traces
  Library,   // the standard library, or PyTorch but for its layers: a break inside lands on the user's call
  StandIn,   // our own Python equivalent of a C function
};

struct Frame {
  const Code* code = nullptr;
  PyObject* globals = nullptr;
  Owner owner = Owner::User;
  Values locals;          // null is unbound
  Values stack;           // null is CPython's null
  Dict* names = nullptr;  // of a class body
  int index = 0;          // the instruction in progress

  Frame* caller = nullptr;
  int depth = 0;
  // Each caller up to the root just pushes what its callee returns, so real code can finish them all.
  bool is_resumable = false;
  Frame* anchor = nullptr;  // where a break in this frame lands: itself or a caller
  Step step = 0;            // that of the instruction in progress, in an anchor

  std::shared_ptr<const Origin> origin;  // remembered from the last operation under this frame

  const Instruction& instruction() const { return code->instructions[index]; }
  int line() const { return instruction().position.line; }
};

}  // namespace torchtrace
