#include "python/c_stack.h"

#include <pthread.h>

#include <algorithm>
#include <cstdint>

#include "python/ref.h"

namespace torchtrace {
namespace {

// The stack grows down, towards `lowest`.
struct StackBounds {
  std::uintptr_t lowest = 0;
  std::size_t size = 0;
};

StackBounds find_bounds() {
#ifdef __APPLE__
  const std::size_t size = pthread_get_stacksize_np(pthread_self());
  return {reinterpret_cast<std::uintptr_t>(pthread_get_stackaddr_np(pthread_self())) - size, size};
#else
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return {};
  void* lowest = nullptr;
  std::size_t size = 0;
  pthread_attr_getstack(&attributes, &lowest, &size);
  pthread_attr_destroy(&attributes);
  return {reinterpret_cast<std::uintptr_t>(lowest), size};
#endif
}

}  // namespace

StackRoom stack_room() {
  thread_local const StackBounds bounds = find_bounds();
  return {reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0)) - bounds.lowest, bounds.size};
}

void require_stack_room() {
  constexpr std::size_t kReserve = std::size_t{128} * 1024;
  const StackRoom room = stack_room();
  if (room.left < std::min(kReserve, room.total / 8))
    throw_python(PyExc_RecursionError, "maximum recursion depth exceeded: the C stack is full");
}

}  // namespace torchtrace
