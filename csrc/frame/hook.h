// What the frame hook does with the frames that it is offered, and when it is on.
#pragma once

#include <memory>

#include "frame/session.h"

namespace torchtrace {

// Meanwhile the Python functions that this thread calls are captured for the session.
class CaptureScope {
 public:
  explicit CaptureScope(const Shared<Session>& session);
  CaptureScope(const CaptureScope&) = delete;
  CaptureScope& operator=(const CaptureScope&) = delete;
  ~CaptureScope();
};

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
