// A torch-level call as dispatcher operators that can be replayed without Python.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "tensor/operators.h"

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

struct AtenCall {
  c10::OperatorHandle op;
  std::vector<Parameter> parameters;
  c10::DispatchKeySet
      skipped_keys{};           // the binding turned these off around the call, as factories do autograd
  std::vector<int> results{};   // a slot for each tensor returned, lists flattened; -1 if it isn't wanted
  std::vector<int> released{};  // the slots that nothing later reads
};

// The first slots are the call's operands. Each other slot is written once.
struct Program {
  std::vector<AtenCall> calls;
  int slot_count = 0;
  std::vector<int> results;  // a slot for each tensor of the Outcome, left to right
};

struct Lowering {
  // What the Python binding called. Replaying it is eager execution, under autograd and autocast too.
  Program as_called;
  // What reached the kernels once composite operators were taken apart, where that is exactly equivalent.
  std::optional<Program> decomposed;
};

}  // namespace torchtrace
