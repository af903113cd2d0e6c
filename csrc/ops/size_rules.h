// How the sizes of an operator's results follow from its arguments', with or without symbols.
//
// A rule compares whatever must agree, so that this becomes a condition. It gives nothing for arguments that
// are invalid or unusual, and the kernel itself judges those.
#pragma once

#include <optional>
#include <vector>

#include "ops/operators.h"
#include "sizes/conditions.h"
#include "torch/symbolic.h"

namespace torchtrace {

inline Sizes sizes_of(const at::Tensor& tensor) { return to_sizes(tensor.sym_sizes()); }

// Widens `sizes` to cover `other`. False if they don't broadcast.
bool broadcast(Sizes& sizes, std::span<const Size> other);

namespace size_rules {

// Pointwise operators and those that rearrange elements.
ResultSizes elementwise(const OperatorCall& call);
ResultSizes like_first(const OperatorCall& call);
ResultSizes copy(const OperatorCall& call);
ResultSizes as_given(const OperatorCall& call);  // by the argument `size`
ResultSizes arange(const OperatorCall& call);
ResultSizes eye(const OperatorCall& call);
ResultSizes concatenate(const OperatorCall& call);
ResultSizes stack(const OperatorCall& call);
ResultSizes repeat(const OperatorCall& call);
ResultSizes pad(const OperatorCall& call);
ResultSizes pixel_shuffle(const OperatorCall& call);

// Indexing.
ResultSizes embedding(const OperatorCall& call);
ResultSizes index_select(const OperatorCall& call);
ResultSizes gather(const OperatorCall& call);
ResultSizes index(const OperatorCall& call);
ResultSizes one_hot(const OperatorCall& call);
ResultSizes repeat_interleave(const OperatorCall& call);
ResultSizes like_second(const OperatorCall& call);

// Reductions, products and the layers of networks.
ResultSizes reduction(const OperatorCall& call);  // over `dim`, or over everything if the overload has none
ResultSizes top_k(const OperatorCall& call);
ResultSizes histogram(const OperatorCall& call);
ResultSizes loss(const OperatorCall& call);
ResultSizes class_loss(const OperatorCall& call);
ResultSizes product(const OperatorCall& call);
ResultSizes product_plus(const OperatorCall& call);
ResultSizes grouped_product(const OperatorCall& call);
ResultSizes layer_norm(const OperatorCall& call);
ResultSizes batch_norm(const OperatorCall& call);
ResultSizes group_norm(const OperatorCall& call);
ResultSizes weight_norm(const OperatorCall& call);
ResultSizes gated(const OperatorCall& call);
ResultSizes attention(const OperatorCall& call);
ResultSizes whole_attention(const OperatorCall& call);
ResultSizes saving_attention(const OperatorCall& call);
ResultSizes recurrence(const OperatorCall& call);
ResultSizes convolution(const OperatorCall& call);
ResultSizes pool(const OperatorCall& call);
ResultSizes resample(const OperatorCall& call);  // to `output_size`, or by `scale_factors`
ResultSizes grid_sample(const OperatorCall& call);

// Gradients. Autograd has paired these calls with valid ones, so they compare nothing.
ResultSizes layer_gradients(const OperatorCall& call);  // those that `output_mask` asks for
ResultSizes attention_gradients(const OperatorCall& call);
ResultSizes saved_attention_gradients(const OperatorCall& call);
ResultSizes single_numbers(const OperatorCall& call);
ResultSizes table_gradient(const OperatorCall& call);
ResultSizes like_input_sizes(const OperatorCall& call);

}  // namespace size_rules
}  // namespace torchtrace
