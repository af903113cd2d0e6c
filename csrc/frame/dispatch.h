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

// Calls a method of an optimized module; see frame/reach.h.
Ref call_reaching(PyObject* module, PyObject* options, PyObject* function, PyObject* args,
                  PyObject* keywords);

// Meanwhile the hook leaves the frames of the `skipped` functions, a tuple, to CPython, but not their
// callees.
Ref call_skipping(PyObject* skipped, PyObject* function, PyObject* args, PyObject* keywords);

// `with optimize(...)`: captures the functions that this thread calls until the matching end_capture.
void begin_capture(PyObject* options);
void end_capture(PyObject* options);

}  // namespace torchtrace
