// Results of the few composite operators that can't be followed to their kernels, since they touch data
// themselves or get more than tensors from those. They are asked above autograd.
#pragma once

#include <ATen/SDPBackend.h>

#include "ops/operators.h"

namespace torchtrace {

// The call may have symbols.
bool has_composite_rule(const OperatorCall& call);
// It must have one, and no symbols.
Stack apply_composite_rule(const OperatorCall& call);

// matmul can't compute with symbols, and autograd has to see its parts. Nothing for another call, for one
// that needs no gradient, or for vectors.
std::optional<Stack> multiply_in_parts(const OperatorCall& call);

// As the operator of ops/saving_attention.h, which autograd can follow. Nothing for another call, for one
// that needs no gradient, or for one that no fused kernel of a GPU would take.
std::optional<Stack> attend_for_training(const OperatorCall& call);
// Of a call that starts with the arguments of scaled_dot_product_attention. It has no symbols.
at::Tensor attention_result(const OperatorCall& call);

// Which kernel scaled_dot_product_attention would choose. The tensors need no data.
at::SDPBackend attention_backend(const Stack& arguments);

}  // namespace torchtrace
