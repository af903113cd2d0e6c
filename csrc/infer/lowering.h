// A torch-level call as dispatcher operators that can be replayed without Python.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ops/operators.h"

namespace torchtrace {

// How to make one argument of an operator.
struct Parameter {
  enum class Kind : std::uint8_t {
    Constant,
    Slot,           // a tensor, or a number where the schema takes a Scalar
    WrappedNumber,  // the number in a slot, where the schema takes a tensor
    FreshTensor,    // a copy of the constant, which the result may alias
    List,           // of `items`; the constant is an empty list of the right type
  };
  Kind kind = Kind::Constant;
  int slot = -1;
  c10::IValue constant{};
  std::vector<Parameter> items{};
};

// Calls visit(const Parameter&) for each use of a slot, left to right.
template <typename Visit>
void for_each_slot(const std::vector<Parameter>& parameters, Visit&& visit) {
  for (const Parameter& parameter : parameters) {
    if (parameter.slot >= 0) visit(parameter);
    for_each_slot(parameter.items, visit);
  }
}

struct AtenCall {
  c10::OperatorHandle op;
  std::vector<Parameter> parameters;
  c10::DispatchKeySet
      skipped_keys{};           // the binding turned these off around the call, as factories do autograd
  std::vector<int> results{};   // a slot for each tensor returned, lists flattened; -1 if it isn't wanted
  std::vector<int> released{};  // the slots that nothing later reads
};

// A slot's tensor, as it was when the slot was filled.
struct Layout {
  TensorMeta meta;
  int base = -1;            // the slot of the argument whose memory it shares, or -1
  std::int64_t offset = 0;  // from that argument's first element
  bool is_number = false;   // then only the dtype counts
};

// The first slots are the call's operands. Each other slot is written once.
struct Program {
  std::vector<AtenCall> calls;
  std::vector<Layout> slots;
  std::vector<int> results;  // a slot for each tensor of the Outcome, left to right
};

struct Lowering {
  // What the Python binding called. Replaying it is eager execution, under autograd and autocast too.
  Program as_called;
  // What reached the kernels once composite operators were taken apart, where that is exactly equivalent.
  std::optional<Program> decomposed;
};

// Pushes the call's arguments. `value_of` is asked for each use of a slot, left to right. Needs no GIL.
void push_arguments(const AtenCall& call, c10::function_ref<c10::IValue(int slot)> value_of, Stack& stack);

// Empties the stack, and calls keep(c10::IValue) for each of the tensors that AtenCall::results counts.
template <typename Keep>
void pop_results(Stack& stack, Keep&& keep) {
  for (c10::IValue& result : stack) {
    if (result.isTensor()) {
      keep(std::move(result));
    } else if (result.isTensorList()) {
      for (const c10::IValue& item : result.toListRef()) keep(item);
    }
  }
  stack.clear();
}

// Makes the call through the dispatcher. Slot n is registers[slots[n]]. Needs no GIL.
void replay(const AtenCall& call, const int* slots, c10::IValue* registers, Stack& stack);

}  // namespace torchtrace
