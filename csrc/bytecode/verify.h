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

// Only the few slots that may hold something but an object are stored. Otherwise a call with n arguments
// would take memory in the square of n, since each instruction has a stack of its own.
class StackKinds {
 public:
  explicit StackKinds(int object_count = 0) : size_(object_count) {}

  int size() const { return size_; }
  // `depth` is 1 for the top.
  SlotKinds peek(int depth = 1) const;
  void set(int depth, SlotKinds kinds);
  // New slots hold objects.
  void resize(int size);
  void push(SlotKinds kinds);
  // Adds the possibilities of a stack of the same size, and tells whether any was new.
  bool widen(const StackKinds& other);

 private:
  struct Slot {
    int position;  // from the bottom
    SlotKinds kinds;
  };

  int size_;
  std::vector<Slot> unusual_;
};

// The stack before each instruction; nothing for those that can't be reached from the first. Throws
// std::logic_error if depths disagree, or an instruction or its handler doesn't find what it needs.
std::vector<std::optional<StackKinds>> verify_stacks(std::span<const Instruction> instructions,
                                                     const StackKinds& initial);

// Whether the handler of an instruction takes effect. It doesn't while the stack is still under its depth,
// which only instructions that can't fail get away with.
inline bool is_handled(const Instruction& instruction, const StackKinds& stack) {
  return instruction.handler.exists() && instruction.handler.depth <= stack.size();
}

}  // namespace torchtrace
