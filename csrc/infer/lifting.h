// Simulating an operator whose arguments have symbols. Its kernel is only ever asked about their hints, which
// tells dtypes and the order of strides, and its row says how the sizes follow.
#pragma once

#include "ops/operators.h"

namespace torchtrace {

bool has_symbols(const OperatorCall& call);

// The results of `simulate` for the call at its hints, with symbols again. Without a rule that applies, the
// arguments' sizes are assumed to stay as they are. Throws Refused if the call resizes an argument.
Stack lift(const OperatorCall& call, c10::function_ref<Stack(const OperatorCall&)> simulate);

}  // namespace torchtrace
