// Interpreter exit.
#pragma once

namespace torchtrace {

// Whether modules are being torn down, which is after the atexit functions have run.
bool is_finalizing();

// Up to 3.13, CPython ends a thread that wants the GIL during finalization with pthread_exit, which unwinds
// its stack. C++ frames would release references without the GIL, and then abort the process. After this
// call, the thread instead sleeps there until the process ends, as all do from 3.14 on. Call it once a
// thread.
void park_thread_at_exit();

}  // namespace torchtrace
