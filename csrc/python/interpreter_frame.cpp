#include "python/interpreter_frame.h"

#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE

#if PY_VERSION_HEX >= 0x030D0000
// Exported, but declared in a header that only compiles as C.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" PyAPI_FUNC(void) _PyEval_FrameClearAndPop(PyThreadState* thread, _PyInterpreterFrame* frame);
#endif

namespace torchtrace {
namespace {

#if PY_VERSION_HEX >= 0x030E0000
// The lowest bit tells whether the reference is counted.
PyObject* borrow(_PyStackRef reference) {
  return reinterpret_cast<PyObject*>(reference.bits &
                                     ~std::uintptr_t{1});  // NOLINT(performance-no-int-to-ptr)
}
#else
template <typename T>
PyObject* borrow(T* reference) {
  return reinterpret_cast<PyObject*>(reference);
}
#endif

PyObject* function_of(const InterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030C0000
  return borrow(frame->f_funcobj);
#else
  return borrow(frame->f_func);
#endif
}

PyObject* code_of(const InterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030D0000
  return borrow(frame->f_executable);
#else
  return borrow(frame->f_code);
#endif
}

#if PY_MINOR_VERSION == 12
// Frames lie in a list of chunks, and the first frame of any chunk but the oldest takes it along.
void pop_frame(PyThreadState* thread, InterpreterFrame* frame) {
  auto** base = reinterpret_cast<PyObject**>(frame);
  _PyStackChunk* chunk = thread->datastack_chunk;
  if (base != chunk->data) {
    thread->datastack_top = base;
    return;
  }
  _PyStackChunk* older = chunk->previous;
  thread->datastack_chunk = older;
  thread->datastack_top = older->data + older->top;
  thread->datastack_limit = reinterpret_cast<PyObject**>(reinterpret_cast<char*>(older) + older->size);
  PyObjectArenaAllocator allocator;
  PyObject_GetArenaAllocator(&allocator);
  allocator.free(allocator.ctx, chunk, chunk->size);
}
#endif

}  // namespace

bool is_fresh(const InterpreterFrame* frame) { return frame->owner == FRAME_OWNED_BY_THREAD; }

bool belongs_to_generator(const InterpreterFrame* frame) { return frame->owner == FRAME_OWNED_BY_GENERATOR; }

PyObject* plain_function_of(const InterpreterFrame* frame) {
  constexpr int kKindFlags = CO_OPTIMIZED | CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR;
  PyObject* function = function_of(frame);
  PyObject* code = code_of(frame);
  if (frame->f_locals != nullptr || function == nullptr || !PyFunction_Check(function)) return nullptr;
  // They differ in the frames that another hook makes for its own rewritten code.
  if (PyFunction_GET_CODE(function) != code) return nullptr;
  return (reinterpret_cast<PyCodeObject*>(code)->co_flags & kKindFlags) == CO_OPTIMIZED ? function : nullptr;
}

void read_arguments(const InterpreterFrame* frame, std::span<PyObject*> arguments) {
  const auto* variable = frame->localsplus;
  for (PyObject*& argument : arguments) argument = borrow(*variable++);
}

void discard_frame([[maybe_unused]] PyThreadState* thread, [[maybe_unused]] InterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030D0000
  _PyEval_FrameClearAndPop(thread, frame);
#elif PY_VERSION_HEX >= 0x030C0000
  // A frame that was never current has no frame object to hand its variables to.
  for (PyObject* variable : std::span(frame->localsplus, frame->stacktop)) Py_XDECREF(variable);
  Py_XDECREF(frame->f_locals);
  Py_DECREF(frame->f_funcobj);
  Py_DECREF(frame->f_code);
  pop_frame(thread, frame);
#endif
  // In 3.11 the caller does it.
}

}  // namespace torchtrace
