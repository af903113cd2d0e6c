// The path of a call: look in the cache, compile on a miss, run the rewritten code, follow its resume stubs.
#pragma once

#include <memory>
#include <span>

#include "frame/session.h"

namespace torchtrace {

// Calls a Python function under capture. `args` and `keywords` are a vectorcall's; `shown` is for
// Session::entry_site.
Ref call_optimized(const Shared<Session>& session, PyObject* function, PyObject* shown,
                   std::span<PyObject* const> args, PyObject* keywords);

// `arguments` are the function and its bound parameters. Null if the frame is to run in CPython.
Ref run_frame(const Shared<Session>& session, Site& entry_site, std::span<PyObject* const> arguments);

}  // namespace torchtrace
