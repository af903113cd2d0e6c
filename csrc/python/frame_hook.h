// The PEP 523 hook, with every difference in frame layout between Python versions hidden.
#pragma once

#include <optional>
#include <span>

#include "python/ref.h"

namespace torchtrace {

// Offered each fresh frame of a plain function: not a generator, coroutine, module or class body, nor
// one entered while a debugger's callback runs. `arguments` are the bound parameters in co_varnames
// order, *args and **kwargs included. Returns the call's result, or nothing to let CPython run the frame.
// May throw. Frames that the handler itself causes are offered too, unless it opens a HookScope(nullptr).
using FrameHandler = std::optional<Ref> (*)(PyObject* function, std::span<PyObject* const> arguments);

// Sets this thread's handler, or none, and puts the previous one back. The hook slows all Python code,
// so it is installed only while some thread's innermost scope has a handler. Cheap: used on every call.
class HookScope {
 public:
  explicit HookScope(FrameHandler handler);
  ~HookScope();
  HookScope(const HookScope&) = delete;
  HookScope& operator=(const HookScope&) = delete;

 private:
  FrameHandler& current_;
  FrameHandler previous_;
};

// What HookScope does, for `with` blocks. Returns the previous handler.
FrameHandler set_frame_handler(FrameHandler handler);

// Calls a Python function without offering its own frame to the handler; the frames it causes are offered.
Ref call_unhooked(PyObject* function, PyObject* const* args, std::size_t nargsf, PyObject* kwnames);

// Whether another extension has installed a hook, before or after ours.
bool has_foreign_hook();

// Whether a trace function written in Python, such as a debugger's, is set on this thread.
bool is_being_debugged();

// Whether so little of this thread's C stack is left that deeper recursion risks a crash.
bool is_stack_low();

}  // namespace torchtrace
