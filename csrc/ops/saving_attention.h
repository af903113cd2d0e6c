// Attention on a GPU as two operators that a stretch can hold.
//
// What PyTorch's fused kernels save for their backward differs from kernel to kernel and from release to
// release. So `saving_attention` runs scaled_dot_product_attention under an autograd graph of its own, and
// returns a tensor of one byte that stands for that graph. `saved_attention_backward` runs it backwards.
#pragma once

#include "ops/operators.h"

namespace torchtrace {

// For the arguments of scaled_dot_product_attention. The result's history leads to the second operator.
at::Tensor attend_and_save(Stack arguments);

}  // namespace torchtrace
