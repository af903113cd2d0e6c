// Inference without the memo: makes the call on dataless tensors and reports what happened.
#pragma once

#include <span>

#include "infer/inference.h"
#include "infer/targets.h"

namespace torchtrace {

struct Examination {
  Inference inference;
  // Whether the target, the constants, the operands and the modes are all that decided it.
  bool is_repeatable = false;
};

// `first_use[i]` is the first operand that is the same tensor or number as operand i.
Examination examine(const Node& call, const Target& target, std::span<const Operand> operands,
                    std::span<const int> first_use);

// See infer_from_example.
Inference examine_example(const Node& call, const Target& target, std::span<const Operand> operands,
                          std::span<const int> first_use, const ExampleData& data);

}  // namespace torchtrace
