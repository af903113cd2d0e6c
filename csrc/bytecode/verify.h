// Follows the stack through every path of some instructions. CPython trusts its bytecode, so this is what
// stands between a mistake in new code and a crash.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "bytecode/instruction.h"

namespace torchtrace {

// What a stack slot may hold, as a set of bits.
using SlotKinds = std::uint8_t;
constexpr SlotKinds kObjectSlot = 1;
constexpr SlotKinds kNullSlot = 2;
constexpr SlotKinds kLastiSlot = 4;  // pushed for a handler; from 3.14 on it is not an object

using StackKinds = std::vector<SlotKinds>;  // top last

// The stack before each instruction; nothing for those that can't be reached from the first. Throws
// std::logic_error if depths disagree, or an instruction or its handler doesn't find what it needs.
std::vector<std::optional<StackKinds>> verify_stacks(std::span<const Instruction> instructions,
                                                     const StackKinds& initial);

// Whether the handler of an instruction takes effect. It doesn't while the stack is still under its depth,
// which only instructions that can't fail get away with.
inline bool is_handled(const Instruction& instruction, const StackKinds& stack) {
  return instruction.handler.exists() && instruction.handler.depth <= std::ssize(stack);
}

}  // namespace torchtrace
