// The size rules of the operators that autograd's derivatives call.
#include "ops/size_rules.h"

namespace torchtrace::size_rules {

// (gradient, input, ...) -> those of the input, the weight and the bias
ResultSizes layer_gradients(const OperatorCall& call) {
  const c10::List<bool> mask = call.named("output_mask")->toBoolList();
  const c10::IValue& weight = *call.named("weight");
  if (!is_given(weight) && (mask[1] || mask[2])) return {};
  const bool is_convolution = call.named("transposed") != nullptr;
  ResultSizes sizes;
  if (mask[0]) sizes.push_back(sizes_of(call.tensor(1)));
  if (mask[1]) sizes.push_back(sizes_of(weight.toTensor()));
  if (mask[2])
    sizes.push_back(is_convolution ? Sizes{sizes_of(call.tensor(0)).at(1)} : sizes_of(weight.toTensor()));
  return sizes;
}

// (gradient, query, key, value, ...)
ResultSizes attention_gradients(const OperatorCall& call) {
  return {sizes_of(call.tensor(1)), sizes_of(call.tensor(2)), sizes_of(call.tensor(3))};
}

// (gradient, query, key, value, attn_mask, ...) -> those that `output_mask` asks for
ResultSizes saved_attention_gradients(const OperatorCall& call) {
  ResultSizes sizes;
  for (int i = 0; i < 4; ++i) {
    if (call.named("output_mask")->toBoolList()[i]) sizes.push_back(sizes_of(call.tensor(i + 1)));
  }
  return sizes;
}

ResultSizes single_numbers(const OperatorCall& /*call*/) { return {Sizes()}; }

// (gradient, indices, num_weights, ...)
ResultSizes table_gradient(const OperatorCall& call) {
  const Sizes sizes = sizes_of(call.tensor(0));
  return sizes.empty() ? ResultSizes() : ResultSizes{{size_in(call.args[2]), sizes.back()}};
}

ResultSizes like_input_sizes(const OperatorCall& call) { return {sizes_in(*call.named("input_sizes"))}; }

}  // namespace torchtrace::size_rules
