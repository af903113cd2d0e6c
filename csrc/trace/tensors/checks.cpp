#include "trace/tensors/checks.h"

#include <unordered_set>

#include "bytecode/ops.h"
#include "python/native_function.h"
#include "trace/protocols/protocols.h"
#include "trace/tensors/late.h"
#include "trace/tensors/recording.h"

namespace torchtrace {
namespace {

// Whether every way on from the instruction ends in a `raise`.
bool leads_to_raise(const Code& code, int first) {
  constexpr std::size_t kMostInstructions = 400;
  std::unordered_set<int> seen;
  for (std::vector<int> pending = {first}; !pending.empty();) {
    const int index = pending.back();
    pending.pop_back();
    if (!seen.insert(index).second) continue;
    const Instruction& instruction = code.instructions[index];
    if (instruction.op == Op::Return || instruction.op == Op::Yield || seen.size() > kMostInstructions)
      return false;
    if (instruction.target >= 0) pending.push_back(instruction.target);
    if (op_falls_through(instruction.op)) pending.push_back(index + 1);
  }
  return true;
}

// The truth for which the jump doesn't raise, if it does for the other.
std::optional<bool> truth_that_goes_on(const Code& code, int index) {
  const Instruction& jump = code.instructions[index];
  const bool raises_if_taken = leads_to_raise(code, jump.target);
  if (raises_if_taken == leads_to_raise(code, index + 1)) return std::nullopt;
  return (jump.op == Op::JumpIfTrue) != raises_if_taken;
}

// Only an exported graph, which has no Python to go back to, shows it.
Ref message_of_check(Trace& trace) {
  const Frame* frame = trace.frame;
  while (frame->owner != Owner::User && frame->caller != nullptr) frame = frame->caller;
  return make_str("the check at " + str_of(frame->code->object->co_filename) + ":" +
                  std::to_string(frame->line()) + " failed");
}

}  // namespace

bool expect(Trace& trace, Late* condition, bool expected, Expectation expectation) {
  const bool is_guess = expectation == Expectation::Guessed;
  if (!may_be_late(trace) || !trace.settings.makes_checks || (is_guess && !trace.settings.makes_guesses) ||
      !trace.exits.prepare_for_check()) {
    return false;
  }
  Value* holds = expected ? condition : compute_late(trace, global<"operator", "not_">(), {{condition}});
  Node node = {
      .target = Ref::create(global<"torch", "ops.aten._assert_scalar.default">()),
      .args = {Argument::of_node(node_of(trace, holds)), Argument::of_constant(message_of_check(trace))},
      .effects = {.can_fail_on_data = true},
      .exit = {.check_step = trace.current_step(), .is_guess = is_guess, .is_unforeseen = true}};
  add_operation(trace, std::move(node));
  trace.recording.has_checks = true;
  return true;
}

bool decide_jump(Trace& trace, Value* condition, int jump) {
  const bool is_of_data = as<Tensor>(condition) != nullptr || is_late(condition);
  const std::optional<bool> expected =
      is_of_data ? truth_that_goes_on(*trace.frame->code, jump) : std::nullopt;
  Value* truth = expected ? truth_of(trace, condition) : nullptr;
  if (truth == nullptr) return is_true(trace, condition);
  if (is_late(truth) && expect(trace, as<Late>(truth), *expected, Expectation::Required)) return *expected;
  return is_true(trace, truth);
}

Value* try_settle(Trace& trace, Late* number) {
  if (number->settled != nullptr || !number->is_steady || !may_be_late(trace)) return number->settled;
  Value* guess = trace.constant(number->example);
  const bool is_bool = number->type == &PyBool_Type;
  Value* condition = is_bool ? number : compute_late(trace, global<"operator", "eq">(), {{number, guess}});
  if (condition != nullptr &&
      expect(trace, as<Late>(condition), !is_bool || guess->real.get() == Py_True, Expectation::Guessed)) {
    number->settled = guess;
  }
  return number->settled;
}

Value* settled(Trace& trace, Value* value) {
  Value* constant = is_late(value) ? try_settle(trace, as<Late>(value)) : nullptr;
  return constant != nullptr ? constant : value;
}

}  // namespace torchtrace
