// Results of the operators that have no meta function in C++, at a cost that doesn't grow with their size.
#pragma once

#include <optional>

#include "ops/operators.h"

namespace torchtrace {

// Nothing if there is no rule, or if the arguments are unusual or invalid: the real kernel judges those.
std::optional<Stack> apply_shape_rule(const OperatorCall& call);
// The same, by the one rule that all elementwise operators share.
std::optional<Stack> apply_elementwise_rule(const OperatorCall& call);
// The same, for any operator with a size rule whose kernel accepts miniatures.
std::optional<Stack> apply_size_rule(const OperatorCall& call);

// For empty and empty_strided, through which kernels make their results; nothing for other operators.
std::optional<Stack> allocate_dataless(const OperatorCall& call);

}  // namespace torchtrace
