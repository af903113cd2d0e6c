#include "rewrite/resume.h"

#include <algorithm>

#include "python/c_stack.h"
#include "rewrite/runtime.h"

namespace torchtrace {
namespace {

using Slot = FrameShape::Slot;

FrameShape shape_after(FrameShape shape, bool jumps) {
  const Instruction& instruction = shape.instruction();
  shape.stack.resize(shape.stack.size() + stack_effect(instruction, jumps), Slot::Value);
  // A call leaves its result where a null may have been. Nothing else that can break touches one.
  if (instruction.op == Op::Call || instruction.op == Op::CallUnpacked) shape.stack.back() = Slot::Value;
  shape.index = jumps ? instruction.target : shape.index + 1;
  return shape;
}

FrameShape shape_in_handler(FrameShape shape) {
  const Handler handler = shape.instruction().handler;
  shape.stack.resize(handler.depth);
  if (handler.pushes_lasti) shape.stack.push_back(Slot::Lasti);
  shape.stack.push_back(Slot::Value);
  shape.index = handler.target;
  return shape;
}

bool has_handler(const FrameShape& shape) { return shape.instruction().handler.exists(); }

// Takes the state off the stack and puts a frame's values in place. With `inner`, it also prepares
// the call of that with the rest of the state. A state that it `empties` is a list.
void write_restore(CodeWriter& writer, const FrameShape& shape, PyObject* inner, bool empties = false) {
  writer.set_position(shape.instruction().position);
  const int state = writer.add_local(".state");
  writer.emit(Op::StoreLocal, state);
  int position = 0;
  const auto load_next = [&] {
    writer.emit(Op::LoadLocal, state);
    writer.emit(Op::LoadConst, 0, make_int(position++));
    writer.emit(Op::GetItem);
  };
  for (int local = 0; local < std::ssize(shape.locals); ++local) {
    if (shape.locals[local] != Slot::Value) continue;
    load_next();
    writer.emit(Op::StoreLocal, local);
  }
  for (const Slot slot : shape.stack) {
    switch (slot) {
      case Slot::Value: load_next(); break;
      case Slot::Null: writer.emit(Op::PushNull); break;
      case Slot::Lasti: writer.load_lasti(); break;
    }
  }
  if (inner != nullptr) {
    writer.emit(Op::LoadConst, 0, inner);
    writer.prepare_call();
    writer.emit(Op::LoadLocal, state);
    writer.emit(Op::LoadConst, 0, make_int(position));
    writer.emit(Op::LoadConst, 0, Py_None);
    writer.emit(Op::BuildSlice, 2);
    writer.emit(Op::GetItem);
  }
  if (empties) {
    writer.emit(Op::LoadLocal, state);
    writer.emit(Op::LoadConst, 0, Py_None);
    writer.emit(Op::LoadConst, 0, Py_None);
    writer.emit(Op::BuildSlice, 2);
    writer.emit(Op::DeleteItem);
  }
  writer.emit(Op::DeleteLocal, state);
}

// Writes one frame's part of a step. An inner frame returns (way, its state and that of its callees).
class StepWriter {
 public:
  StepWriter(CodeWriter& writer, std::span<const FrameShape> frames, const ResumeStubs* stubs)
      : writer_(writer), shape_(frames.front()), callees_(frames.subspan(1)), stubs_(stubs) {}

  void write() {
    write_restore(writer_, shape_, callees_.empty() ? Ref() : step_of_callees());
    const Handler& handler = shape_.instruction().handler;
    const bool catches = handler.exists() && std::ranges::none_of(callees_, has_handler);
    const Label raised = writer_.new_label();
    if (catches) writer_.set_handler(raised, handler.depth, handler.pushes_lasti);
    callees_.empty() ? write_instruction() : write_call();
    if (catches) {
      writer_.bind(raised);
      leave(shape_in_handler(shape_), kRaises);
    }
  }

 private:
  Ref step_of_callees() const {
    CodeWriter inner(decode(callees_.front().code));
    StepWriter(inner, callees_, nullptr).write();
    return runtime::callable_for(inner.finish(), callees_.front().globals);
  }

  void write_instruction() {
    const Instruction& instruction = shape_.instruction();
    const Label jumped = writer_.new_label();
    writer_.emit(Op::LoadConst, 0, runtime::raise_interrupt());
    writer_.prepare_call();
    writer_.emit(Op::Call, 0);
    writer_.emit(Op::PopTop);
    writer_.copy(shape_.index, jumped);
    writer_.clear_handler();
    if (op_falls_through(instruction.op)) leave(shape_after(shape_, false), kFallsThrough);
    if (instruction.target >= 0) {
      writer_.bind(jumped);
      leave(shape_after(shape_, true), kJumps);
    }
  }

  void write_call() {
    writer_.emit(Op::Call, 1);
    writer_.clear_handler();
    const int way = writer_.add_local(".way");
    const int callees = writer_.add_local(".callees");
    writer_.emit(Op::Unpack, 2);
    writer_.emit(Op::StoreLocal, way);
    writer_.emit(Op::StoreLocal, callees);
    pack(shape_);
    writer_.emit(Op::LoadLocal, callees);
    writer_.emit(Op::DeleteLocal, callees);
    writer_.emit(Op::Binary, static_cast<int>(BinaryOperator::Add));
    if (stubs_ == nullptr) {
      writer_.emit(Op::LoadLocal, way);
      return return_pair();
    }
    for (int candidate = 0; candidate < kWayCount; ++candidate) {
      if (!(*stubs_)[candidate]) continue;
      const Label other = writer_.new_label();
      writer_.emit(Op::LoadLocal, way);
      writer_.emit(Op::LoadConst, 0, make_int(candidate));
      writer_.emit(Op::Compare, Py_EQ);
      writer_.emit_jump(Op::JumpIfFalse, other);
      write_resume(writer_, (*stubs_)[candidate]);
      writer_.bind(other);
    }
    writer_.emit(Op::Return);  // not reached: the callees took one of the ways, or raised
  }

  // Empties the stack, and pushes a tuple of the frame's values.
  void pack(const FrameShape& shape) {
    while (spills_.size() < shape.stack.size())
      spills_.push_back(writer_.add_local(".stack" + std::to_string(spills_.size())));
    for (auto slot = std::ssize(shape.stack); slot-- > 0;) writer_.emit(Op::StoreLocal, spills_[slot]);
    for (int local = 0; local < std::ssize(shape.locals); ++local) {
      if (shape.locals[local] == Slot::Value) writer_.emit(Op::LoadLocal, local);
    }
    for (std::size_t slot = 0; slot < shape.stack.size(); ++slot) {
      if (shape.stack[slot] == Slot::Value) writer_.emit(Op::LoadLocal, spills_[slot]);
    }
    writer_.emit(Op::BuildTuple, shape.value_count());
    // An exception's traceback holds this frame, which must not hold the exception in turn.
    for (std::size_t slot = 0; slot < shape.stack.size(); ++slot) {
      if (shape.stack[slot] == Slot::Value) writer_.emit(Op::DeleteLocal, spills_[slot]);
    }
  }

  void leave(const FrameShape& shape, Way way) {
    pack(shape);
    if (stubs_ != nullptr) return write_resume(writer_, (*stubs_)[way]);
    writer_.emit(Op::LoadConst, 0, make_int(way));
    return_pair();
  }

  // state, way --
  void return_pair() {
    writer_.emit(Op::Swap, 2);
    writer_.emit(Op::BuildTuple, 2);
    writer_.emit(Op::Return);
  }

  CodeWriter& writer_;
  const FrameShape& shape_;
  std::span<const FrameShape> callees_;
  const ResumeStubs* stubs_;  // null in an inner frame
  std::vector<int> spills_;
};

}  // namespace

Successors successors_of(const std::vector<FrameShape>& frames) {
  const auto ending_in = [&](std::size_t count, FrameShape innermost) {
    Start start = {{frames.begin(), frames.begin() + static_cast<std::ptrdiff_t>(count)}};
    start.frames.back() = std::move(innermost);
    return start;
  };
  Successors successors;
  const Instruction& instruction = frames.back().instruction();
  if (op_falls_through(instruction.op)) {
    successors[kFallsThrough] = ending_in(frames.size(), shape_after(frames.back(), false));
    successors[kFallsThrough]->has_call_result =
        instruction.op == Op::Call || instruction.op == Op::CallUnpacked || instruction.op == Op::ForIter;
  }
  if (instruction.target >= 0)
    successors[kJumps] = ending_in(frames.size(), shape_after(frames.back(), true));
  if (const auto catcher = std::find_if(frames.rbegin(), frames.rend(), has_handler);
      catcher != frames.rend()) {
    successors[kRaises] = ending_in(frames.rend() - catcher, shape_in_handler(*catcher));
  }
  return successors;
}

void write_step(CodeWriter& writer, std::span<const FrameShape> frames, const ResumeStubs& stubs) {
  StepWriter(writer, frames, &stubs).write();
}

void write_resume(CodeWriter& writer, PyObject* stub) {
  writer.emit(Op::LoadConst, 0, stub);
  writer.prepare_call();
  writer.emit(Op::Copy, 3);
  writer.emit(Op::Call, 1);
  writer.emit(Op::Swap, 2);
  writer.emit(Op::PopTop);
  writer.emit(Op::Return);
}

Ref make_continuation(std::span<const FrameShape> frames, std::optional<int> raises_at) {
  require_stack_room();
  const FrameShape& shape = frames.front();
  const bool is_calling = frames.size() > 1;
  CodeWriter writer(decode(shape.code));
  const Ref callee = is_calling ? make_continuation(frames.subspan(1), raises_at)
                                : Ref::create(raises_at ? runtime::raise_only_item() : nullptr);
  write_restore(writer, shape, callee, /*empties=*/true);
  if (callee) {
    writer.use_handler_of(is_calling ? shape.index : *raises_at);
    writer.emit(Op::Call, 1);
    writer.clear_handler();
    if (!is_calling) writer.emit(Op::PopTop);
  }
  const Label entry = writer.new_label();
  writer.emit_jump(Op::Jump, entry);
  writer.copy_body(shape.index + (is_calling ? 1 : 0), entry);
  return runtime::callable_for(writer.finish(), shape.globals);
}

}  // namespace torchtrace
