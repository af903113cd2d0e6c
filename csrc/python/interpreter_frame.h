// CPython's private frames, whose layout and ownership change with every version.
#pragma once

#include <span>

#include "python/ref.h"

struct _PyInterpreterFrame;  // NOLINT(bugprone-reserved-identifier): CPython chooses the name

namespace torchtrace {

using InterpreterFrame = _PyInterpreterFrame;

// Whether the frame was pushed for a call and has yet to run, as opposed to a generator's being resumed.
bool is_fresh(const InterpreterFrame* frame);
bool belongs_to_generator(const InterpreterFrame* frame);

// The function that a fresh frame is a call of; null if that makes a generator or coroutine, or if the
// frame is that of a module, a class body or `exec`.
PyObject* plain_function_of(const InterpreterFrame* frame);

// Fills `arguments` with a fresh frame's first variables, borrowed.
void read_arguments(const InterpreterFrame* frame, std::span<PyObject*> arguments);

// Does for a fresh frame that will never run what running it would have done at its end.
void discard_frame(PyThreadState* thread, InterpreterFrame* frame);

}  // namespace torchtrace
