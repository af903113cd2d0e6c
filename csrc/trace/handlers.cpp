#include "trace/handlers.h"

#include <algorithm>

#include "python/native_function.h"

namespace torchtrace {
namespace {

// Asks no guard: the lookup of __exit__, or the call that would leave the block, has one.
bool only_restores_modes(const Value* exit) {
  if (exit == nullptr) return false;
  PyObject* function =
      exit->kind == Value::Kind::Method ? static_cast<const Method*>(exit)->function->real : exit->real;
  if (function != nullptr && PyMethod_Check(function)) function = PyMethod_GET_FUNCTION(function);
  const auto known = tuple_items(global<"torchtrace._tracing.rules", "PASSING_EXITS">());
  return std::ranges::find(known, function) != known.end();
}

Handler innermost_handler(const Frame& frame, const auto& is_wanted) {
  if (frame.owner == Owner::StandIn) return {};
  const auto& instructions = frame.code->instructions;
  Handler handler = frame.instruction().handler;
  for (std::size_t steps = 0; handler.exists() && steps < instructions.size(); ++steps) {
    if (is_wanted(kind_of(frame, handler))) return handler;
    handler = instructions[handler.target].handler;
  }
  return {};
}

}  // namespace

HandlerKind kind_of(const Frame& frame, const Handler& handler) {
  const auto& instructions = frame.code->instructions;
  if (instructions[handler.target].op != Op::PushExcInfo) return HandlerKind::Passing;
  const Instruction& second = instructions[handler.target + 1];
  if (second.op != Op::WithExceptStart) return HandlerKind::Try;
  // By then the stack also has the offset, the exception that was being handled, and the new one.
  const std::size_t place = handler.depth + 3 - second.arg;
  return place < frame.stack.size() && only_restores_modes(frame.stack[place]) ? HandlerKind::Passing
                                                                               : HandlerKind::With;
}

Handler acting_handler(const Frame& frame) {
  return innermost_handler(frame, [](HandlerKind kind) { return kind != HandlerKind::Passing; });
}

Handler try_handler(const Frame& frame) {
  return innermost_handler(frame, [](HandlerKind kind) { return kind == HandlerKind::Try; });
}

}  // namespace torchtrace
