#include "python/finalization.h"

#include <pthread.h>
#include <unistd.h>

#include <memory>

#include "python/ref.h"

// Other C libraries don't unwind.
#if defined(__GLIBC__) && PY_VERSION_HEX < 0x030E0000
#define TORCHTRACE_THREADS_UNWIND
// Exported, but no longer declared.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" void _pthread_cleanup_push(_pthread_cleanup_buffer* buffer, void (*routine)(void*),
                                      void* argument);
#endif

namespace torchtrace {

bool is_finalizing() {
#if PY_VERSION_HEX >= 0x030D0000
  return Py_IsFinalizing() != 0;
#else
  return _Py_IsFinalizing() != 0;
#endif
}

void park_thread_at_exit() {
#ifdef TORCHTRACE_THREADS_UNWIND
  // glibc runs a handler once it has unwound past the buffer. The heap counts as passed from the start, so
  // this one runs before any destructor does.
  thread_local const auto buffer = std::make_unique<_pthread_cleanup_buffer>();
  const auto park = [](void* /*unused*/) {
    while (is_finalizing()) pause();
  };
  _pthread_cleanup_push(buffer.get(), park, nullptr);
#endif
}

}  // namespace torchtrace
