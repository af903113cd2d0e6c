#include "frame/unwind.h"

#include <algorithm>

#include "rewrite/resume.h"

namespace torchtrace {
namespace {

using Slot = FrameShape::Slot;

PyObject* carrier_class() {
  static PyObject* const type =
      steal_or_throw(PyErr_NewException("torchtrace.Unwinding", PyExc_BaseException, nullptr)).release();
  return type;
}

// Whether an exception at `index` gets to `outer`, at once or after other handlers.
bool is_under(const Code& code, int index, const Handler& outer) {
  if (!outer.exists()) return true;
  for (std::size_t steps = 0; steps < code.instructions.size(); ++steps) {
    index = code.instructions[index].handler.target;
    if (index < 0 || index == outer.target) break;
  }
  return index == outer.target;
}

// After `lock.acquire()` or `token = push()`, the `try` only starts once the result is off the stack.
void enter_next_block(FrameShape& shape, PyObject* values) {
  const Code& code = decode(shape.code);
  const Instruction& first = shape.instruction();
  const bool takes_result =
      (first.op == Op::PopTop || first.op == Op::StoreLocal) && shape.stack.back() == Slot::Value;
  int next = shape.index + (takes_result ? 1 : 0);
  while (code.instructions[next].op == Op::Nop) ++next;
  const Handler& handler = code.instructions[next].handler;
  if (handler == first.handler || !is_under(code, next, first.handler)) return;

  if (takes_result) {
    const Py_ssize_t frame_start = PyList_GET_SIZE(values) - shape.value_count();
    const Ref result = call_python(attribute(values, "pop"));
    shape.stack.pop_back();
    if (first.op == Op::StoreLocal) {
      const Py_ssize_t at =
          frame_start + std::ranges::count(std::span(shape.locals).first(first.arg), Slot::Value);
      const bool was_bound = std::exchange(shape.locals[first.arg], Slot::Value) == Slot::Value;
      check(PyList_SetSlice(values, at, at + (was_bound ? 1 : 0), make_tuple({result})));
    }
  }
  shape.index = next;
}

// The instruction whose handler applies. The code that leaves a block normally lies outside it, and a frame
// that is about to run that still has the block to leave.
int protecting_instruction(const FrameShape& shape) {
  const Code& code = decode(shape.code);
  for (int index = 0; index < std::ssize(code.instructions); ++index) {
    const Instruction& before = code.instructions[index];
    const bool leads_here =
        before.target == shape.index || (index + 1 == shape.index && op_falls_through(before.op));
    if (leads_here && before.op != Op::Swap && before.handler.depth <= std::ssize(shape.stack) &&
        !is_under(code, shape.index, before.handler))
      return index;
  }
  return shape.index;
}

// A handler that is about to start must still run, so it gets the exception in place of its own.
void displace_exception(PyObject* values, PyObject* exception) {
  const Py_ssize_t top = PyList_GET_SIZE(values) - 1;
  PyObject* displaced = PyList_GET_ITEM(values, top);
  PyException_SetContext(exception, Py_NewRef(displaced));
  // CPython counts on a traceback when it calls __exit__.
  if (!Ref::steal(PyException_GetTraceback(exception)))
    check(PyException_SetTraceback(exception, attribute(displaced, "__traceback__")));
  check(PyList_SetItem(values, top, Py_NewRef(exception)));
}

Ref raise_inside(std::vector<FrameShape> frames, PyObject* state, PyObject* exception) {
  const Ref values = steal_or_throw(PySequence_List(state));
  if (frames.back().instruction().op == Op::PushExcInfo) {
    displace_exception(values, exception);
    return call_python(make_continuation(frames), values);
  }
  if (protecting_instruction(frames.back()) == frames.back().index) enter_next_block(frames.back(), values);
  check(PyList_Append(values, exception));
  return call_python(make_continuation(frames, protecting_instruction(frames.back())), values);
}

}  // namespace

Ref unwind(const Start& start, PyObject* state, const Ref& failure) {
  const bool is_error = PythonError(failure).matches(PyExc_Exception);
  const Ref raised = is_error ? call_python(carrier_class(), failure) : failure;
  try {
    Ref result = raise_inside(start.frames, state, raised);
    if (!is_error) return result;
  } catch (const PythonError& error) {
    if (error.exception() != raised.get()) throw;
  }
  throw PythonError(failure);
}

}  // namespace torchtrace
