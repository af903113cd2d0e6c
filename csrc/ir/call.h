// An operator with its arguments, but for the values that an instruction gives it.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "ops/operators.h"

namespace torchtrace::ir {

// How to make one argument.
struct Parameter {
  enum class Kind : std::uint8_t {
    Constant,
    Operand,        // the instruction's next: a tensor, or a number where the schema takes a Scalar
    WrappedNumber,  // its next, a number, where the schema takes a tensor
    Size,           // an int with symbols
    FreshTensor,    // a copy of the constant, which the result may alias
    List,           // of `items`; the constant is an empty list of the right type
  };
  Kind kind = Kind::Constant;
  c10::IValue constant{};
  Size size{};
  std::vector<Parameter> items{};

  // A Constant if all the items are.
  static Parameter list_of(const c10::TypePtr& element_type, std::vector<Parameter> items);
  // How many of the instruction's operands it takes.
  int operand_count() const;
};

struct Call {
  c10::OperatorHandle op;
  std::shared_ptr<const OperatorFacts> facts;
  std::vector<Parameter> parameters;
  c10::DispatchKeySet skipped_keys{};  // the binding turned these off around it, as factories do autograd
  bool is_cached_cast = false;         // see lower/cached_casts.h
};

// The argument for a number where the schema takes a tensor.
at::Tensor wrapped_number(const c10::IValue& number);

// Asks `next_operand` for each in turn. Needs no GIL.
void push_arguments(const Call& call, c10::function_ref<c10::IValue()> next_operand, SymbolValues symbols,
                    Stack& stack);

// Empties the stack, and calls keep(c10::IValue) for each tensor on it, with lists flattened.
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

}  // namespace torchtrace::ir
