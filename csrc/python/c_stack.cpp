#include "python/c_stack.h"

#include <pthread.h>
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/resource.h>
#endif

#include <algorithm>
#include <climits>
#include <cstdint>
#include <optional>

#include "python/ref.h"

namespace torchtrace {
namespace {

// The stack grows down, towards `lowest`.
struct StackBounds {
  std::uintptr_t lowest = 0;
  std::size_t size = 0;
};

// For the first thread glibc reads the whole memory map, which takes milliseconds once torch is loaded. But
// the program's name is at the top of that stack, and the kernel keeps 128 MB under it free.
std::optional<StackBounds> bounds_of_first_thread() {
#ifdef __linux__
  constexpr rlim_t kSurelyFree = rlim_t{64} << 20;
  rlimit limit{};
  const std::uintptr_t name = getauxval(AT_EXECFN);
  if (name == 0 || getrlimit(RLIMIT_STACK, &limit) != 0 || limit.rlim_cur > kSurelyFree) return std::nullopt;
  const std::uintptr_t top = name + PATH_MAX;  // at the most
  const auto here = reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0));
  if (here < name && here > top - limit.rlim_cur) return StackBounds{top - limit.rlim_cur, limit.rlim_cur};
#endif
  return std::nullopt;
}

StackBounds find_bounds() {
  if (const std::optional<StackBounds> bounds = bounds_of_first_thread()) return *bounds;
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
