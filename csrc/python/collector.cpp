#include "python/collector.h"

#include <pthread.h>

namespace torchtrace {
namespace {

// Of all the pauses that are open, only the one that found the collector enabled does anything.
bool is_paused = false;
constinit thread_local bool is_paused_by_this_thread = false;

// The thread that would have ended the pause doesn't live on in a child.
const int kUnpausesInChild = pthread_atfork(nullptr, nullptr, [] {
  if (!is_paused || is_paused_by_this_thread || PyGILState_Check() == 0) return;
  is_paused = false;
  PyGC_Enable();
});

}  // namespace

CollectorPause::CollectorPause() : was_enabled_(PyGC_Disable() != 0) {
  if (was_enabled_) is_paused = is_paused_by_this_thread = true;
}

CollectorPause::~CollectorPause() {
  if (!was_enabled_) return;
  is_paused = is_paused_by_this_thread = false;
  PyGC_Enable();
}

}  // namespace torchtrace
