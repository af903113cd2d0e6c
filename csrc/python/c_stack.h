// How much of the running thread's C stack is left.
#pragma once

#include <cstddef>

namespace torchtrace {

struct StackRoom {
  std::size_t left;  // huge if unknown, as on a stack that a coroutine library made
  std::size_t total;
};

StackRoom stack_room();

// Throws RecursionError if next to none is left.
void require_stack_room();

}  // namespace torchtrace
