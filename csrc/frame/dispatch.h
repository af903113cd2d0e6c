// The path of a call: look in the cache, compile on a miss, run the rewritten code, follow its resume stubs.
#pragma once

#include <memory>
#include <span>

#include "frame/session.h"

namespace torchtrace {

// Calls a Python function under capture. `args` and `keywords` are a vectorcall's; `shown` is for
// Session::entry_site.
Ref call_optimized(const std::shared_ptr<Session>& session, PyObject* function, PyObject* shown,
                   std::span<PyObject* const> args, PyObject* keywords);

// `with optimize(...)`: captures the functions that this thread calls until the matching end_capture.
void begin_capture(PyObject* options);
void end_capture(PyObject* options);

}  // namespace torchtrace
