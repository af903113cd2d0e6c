#include "trace/effects/handlers.h"

#include <algorithm>

#include "python/native_function.h"
#include "python/package.h"

namespace torchtrace {
namespace {

// Asks no guard: the lookup of __exit__, or the call that would leave the block, has one.
bool only_restores_modes(const Value* exit) {
  if (exit == nullptr) return false;
  PyObject* function =
      exit->kind == Value::Kind::Method ? static_cast<const Method*>(exit)->function->real : exit->real;
  if (function != nullptr && PyMethod_Check(function)) function = PyMethod_GET_FUNCTION(function);
  const auto known = tuple_items(package::passing_exits());
  return std::ranges::find(known, function) != known.end();
}

bool names_builtin_error(const Frame& frame, const Instruction& load) {
  if (load.op != Op::LoadGlobal || PyDict_GetItem(frame.globals, load.object) != nullptr) return false;
  PyObject* found = PyDict_GetItem(PyModule_GetDict(global<"builtins">()), load.object);
  return found != nullptr && PyType_Check(found) &&
         PyType_IsSubtype(as_type(found), as_type(PyExc_Exception)) != 0;
}

// Whether all its clauses are `except` with one of Python's own errors.
bool only_catches_errors(const Frame& frame, const Handler& handler) {
  const auto& instructions = frame.code->instructions;
  int clause = handler.target + 1;
  while (names_builtin_error(frame, instructions[clause]) &&
         instructions[clause + 1].op == Op::CheckExcMatch && instructions[clause + 2].op == Op::JumpIfFalse) {
    clause = instructions[clause + 2].target;
  }
  return instructions[clause].op == Op::Reraise;
}

// Errs towards no. A bare `except` starts by dropping the exception, and any other tests it.
bool is_finally(const Frame& frame, const Handler& handler) {
  const auto body = std::span(frame.code->instructions).subspan(handler.target + 1);
  const auto decisive = std::ranges::find_if(body, [](const Instruction& each) {
    return each.op == Op::Reraise || each.op == Op::CheckExcMatch || each.op == Op::PopExcept;
  });
  return body[0].op != Op::PopTop && decisive != body.end() && decisive->op == Op::Reraise;
}

Handler innermost_handler(const Frame& frame, const auto& is_wanted) {
  if (frame.owner == Owner::StandIn) return {};
  const auto& instructions = frame.code->instructions;
  Handler handler = frame.instruction().handler;
  for (std::size_t steps = 0; handler.exists() && steps < instructions.size(); ++steps) {
    if (is_wanted(handler)) return handler;
    handler = instructions[handler.target].handler;
  }
  return {};
}

}  // namespace

HandlerKind kind_of(const Frame& frame, const Handler& handler) {
  const auto& instructions = frame.code->instructions;
  const auto around_step = tuple_items(package::around_step());
  if (instructions[handler.target].op != Op::PushExcInfo ||
      std::ranges::count(around_step, as_object(frame.code->object)) > 0)
    return HandlerKind::Passing;
  const Instruction& second = instructions[handler.target + 1];
  if (second.op != Op::WithExceptStart) return HandlerKind::Try;
  // By then the stack also has the offset, the exception that was being handled, and the new one.
  const std::size_t place = handler.depth + 3 - second.arg;
  return place < frame.stack.size() && only_restores_modes(frame.stack[place]) ? HandlerKind::Passing
                                                                               : HandlerKind::With;
}

Handler acting_handler(const Frame& frame) {
  return innermost_handler(frame,
                           [&](const Handler& each) { return kind_of(frame, each) != HandlerKind::Passing; });
}

Handler catching_handler(const Frame& frame) {
  return innermost_handler(frame, [&](const Handler& each) {
    return kind_of(frame, each) == HandlerKind::Try && !is_finally(frame, each);
  });
}

bool acts_on_close(const Frame& frame) {
  const auto acts = [&](const Handler& each) {
    return frame.code->instructions[each.target].op == Op::PushExcInfo && !only_catches_errors(frame, each);
  };
  return innermost_handler(frame, acts).exists();
}

}  // namespace torchtrace
