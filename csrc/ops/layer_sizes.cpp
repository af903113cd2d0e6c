// The size rules of reductions, products and the layers of networks.
#include <algorithm>
#include <cmath>

#include "ops/size_rules.h"

namespace torchtrace::size_rules {
namespace {

// Whether the optional tensors from `first` to `last` all have these sizes.
bool have_sizes(const OperatorCall& call, int first, int last, const Sizes& sizes) {
  return std::all_of(call.args.begin() + first, call.args.begin() + last + 1, [&](const c10::IValue& value) {
    return !is_given(value) || are_equal(sizes_of(value.toTensor()), sizes);
  });
}

// An argument with a number for each of `count` dimensions, or one for all.
Sizes per_dimension(const c10::IValue* argument, std::size_t count, const Sizes& otherwise) {
  const Sizes given = argument != nullptr ? sizes_in(*argument) : Sizes();
  return given.empty() ? otherwise : given.size() == count ? given : Sizes(count, given[0]);
}

// As matmul's.
ResultSizes product_of_sizes(Sizes left, Sizes right) {
  if (left.empty() || right.empty()) return {};
  const auto take_last = [](Sizes& sizes) {
    const Size last = sizes.back();
    sizes.pop_back();
    return last;
  };
  Sizes matrix;
  const Size depth = take_last(left);
  if (!left.empty()) matrix.push_back(take_last(left));
  if (right.size() > 1) matrix.push_back(take_last(right));
  if (!is_equal(depth, take_last(right)) || !broadcast(left, right)) return {};
  left.insert(left.end(), matrix.begin(), matrix.end());
  return {left};
}

// How many dimensions an operator such as max_pool2d slides over.
std::size_t spatial_rank(const OperatorCall& call) {
  const std::string& name = call.facts->name;
  return name.find("1d") != std::string::npos ? 1 : name.find("2d") != std::string::npos ? 2 : 3;
}

}  // namespace

ResultSizes reduction(const OperatorCall& call) {
  if (call.named("other") != nullptr) return elementwise(call);  // max and min of two tensors
  const Sizes input = sizes_of(call.tensor(0));
  const c10::IValue* dim = call.named("dim");
  const c10::IValue* keepdim = call.named("keepdim");
  if (product_of(input) == 0) return {};
  std::vector<std::int64_t> dims;
  if (dim != nullptr && !dim->isNone()) dims = dim->isInt() ? std::vector{dim->toInt()} : dim->toIntVector();
  Sizes sizes;
  Size count = 1;
  for (std::int64_t i = 0; i < std::ssize(input); ++i) {
    const bool is_reduced =
        dims.empty() || std::ranges::count(dims, i) + std::ranges::count(dims, i - std::ssize(input)) > 0;
    if (!is_reduced) sizes.push_back(input[i]);
    if (is_reduced) count *= input[i];
    if (is_reduced && keepdim != nullptr && keepdim->toBool()) sizes.emplace_back(1);
  }
  // A variance of too few elements warns, which smaller operands can't show.
  const c10::IValue* correction = call.named("correction");
  if (correction != nullptr && is_at_most(count, correction->isNone() ? 1 : correction->toScalar().toLong()))
    return {};
  return {sizes};
}

ResultSizes top_k(const OperatorCall& call) {
  Sizes sizes = sizes_of(call.tensor(0));
  if (sizes.empty()) return {};
  Size& size = sizes[c10::maybe_wrap_dim(call.args[2].toInt(), std::ssize(sizes))];
  if (is_less(size, size_in(call.args[1]))) return {};
  size = size_in(call.args[1]);
  return {sizes};
}

ResultSizes loss(const OperatorCall& call) {
  const ResultSizes unreduced = elementwise(call);
  return unreduced.empty() || call.named("reduction")->toInt() == 0 ? unreduced : ResultSizes{Sizes()};
}

// (scores, classes, weight, reduction, ignore_index) -> (loss, total_weight)
ResultSizes class_loss(const OperatorCall& call) {
  Sizes sizes = sizes_of(call.tensor(0));
  if (sizes.size() < 2 || !have_sizes(call, 2, 2, {sizes[1]})) return {};
  sizes.erase(sizes.begin() + 1);
  if (!have_sizes(call, 1, 1, sizes)) return {};
  return {call.args[3].toInt() == 0 ? sizes : Sizes(), Sizes()};
}

ResultSizes product(const OperatorCall& call) {
  return product_of_sizes(sizes_of(call.tensor(0)), sizes_of(call.tensor(1)));
}

ResultSizes product_plus(const OperatorCall& call) {
  ResultSizes sizes = product_of_sizes(sizes_of(call.tensor(1)), sizes_of(call.tensor(2)));
  return !sizes.empty() && broadcast(sizes[0], sizes_of(call.tensor(0))) ? sizes : ResultSizes();
}

// (left, right, offsets, bias, out_dtype). Only for rows that are dealt out to a stack of matrices.
ResultSizes grouped_product(const OperatorCall& call) {
  constexpr std::int64_t kRowAlignment = 16;  // bytes; the kernels pad other rows, or reject them
  const Sizes left = sizes_of(call.tensor(0));
  const Sizes right = sizes_of(call.tensor(1));
  if (left.size() != 2 || right.size() != 3 || !is_given(call.args[2]) || !call.args[4].isNone() ||
      !are_equal(Sizes{left[1], right[2] * call.tensor(0).element_size() % kRowAlignment},
                 Sizes{right[1], 0})) {
    return {};
  }
  return {{left[0], right[2]}};
}

// (input, bins, min, max)
ResultSizes histogram(const OperatorCall& call) { return {{size_in(call.args[1])}}; }

// (input, normalized_shape, weight, bias, eps) -> (output, mean, rstd)
ResultSizes layer_norm(const OperatorCall& call) {
  const Sizes sizes = sizes_of(call.tensor(0));
  const Sizes normalized = sizes_in(call.args[1]);
  if (normalized.size() > sizes.size() || !are_equal(normalized, std::span(sizes).last(normalized.size())) ||
      !have_sizes(call, 2, 3, normalized)) {
    return {};
  }
  Sizes statistics = sizes;
  std::fill_n(statistics.rbegin(), normalized.size(), 1);
  return {sizes, statistics};
}

// (input, weight, bias, running_mean, running_var, ...) -> (output, mean, invstd)
ResultSizes batch_norm(const OperatorCall& call) {
  const Sizes sizes = sizes_of(call.tensor(0));
  if (sizes.size() < 2 || !have_sizes(call, 1, 4, {sizes[1]})) return {};
  return {sizes, {sizes[1]}};
}

// (input, weight, bias, batch, channels, area, groups, eps) -> (output, mean, rstd)
ResultSizes group_norm(const OperatorCall& call) {
  const Sizes sizes = sizes_of(call.tensor(0));
  const std::int64_t groups = call.args[6].toInt();
  if (sizes.size() < 2 || groups <= 0 || !is_equal(sizes[1] % groups, 0) ||
      !have_sizes(call, 1, 2, {sizes[1]}))
    return {};
  const Sizes given = {size_in(call.args[3]), size_in(call.args[4]), size_in(call.args[5])};
  if (!are_equal(given, Sizes{sizes[0], sizes[1], product_of(std::span(sizes).subspan(2))})) return {};
  return {sizes, {sizes[0], groups}};
}

// (v, g, dim) -> (weight, norms)
ResultSizes weight_norm(const OperatorCall& call) {
  return {sizes_of(call.tensor(0)), sizes_of(call.tensor(1))};
}

ResultSizes gated(const OperatorCall& call) {
  Sizes sizes = sizes_of(call.tensor(0));
  if (sizes.empty()) return {};
  Size& size = sizes[c10::maybe_wrap_dim(call.args[1].toInt(), std::ssize(sizes))];
  if (!is_equal(size % 2, 0)) return {};
  size = size / 2;
  return {sizes};
}

// (query, key, value, ...) -> (output, logsumexp)
ResultSizes attention(const OperatorCall& call) {
  const ResultSizes output = whole_attention(call);
  if (output.empty() || !are_equal(output[0], sizes_of(call.tensor(0)))) return {};
  return {output[0], {output[0][0], output[0][1], output[0][2]}};
}

// (query, key, value, ...) -> output
ResultSizes whole_attention(const OperatorCall& call) {
  const Sizes query = sizes_of(call.tensor(0));
  const Sizes key = sizes_of(call.tensor(1));
  const Sizes value = sizes_of(call.tensor(2));
  if (query.size() != 4 || key.size() != 4 || value.size() != 4 || key[1] == 0 ||
      !is_equal(key[0], query[0]) || !is_equal(key[3], query[3]) || !is_equal(query[1] % key[1], 0) ||
      !are_equal(std::span(key).first(3), std::span(value).first(3))) {
    return {};
  }
  const Sizes scores = {query[0], query[1], query[2], key[2]};
  Sizes with_mask = scores;
  const c10::IValue& mask = *call.named("attn_mask");
  if (is_given(mask) && !(broadcast(with_mask, sizes_of(mask.toTensor())) && are_equal(with_mask, scores)))
    return {};
  return {{query[0], query[1], query[2], value[3]}};
}

ResultSizes saving_attention(const OperatorCall& call) {
  const ResultSizes output = whole_attention(call);
  return output.empty() ? output : ResultSizes{output[0], {1}};
}

// (input, states, weights, has_biases, layers, dropout, train, bidirectional, batch_first) -> (output,
// *states)
ResultSizes recurrence(const OperatorCall& call) {
  const c10::IValue* batch_first = call.named("batch_first");
  ResultSizes results = {sizes_of(call.tensor(0))};
  if (batch_first == nullptr || results[0].size() != 3) return {};
  for_each_tensor(call.args[1], [&](const at::Tensor& state) { results.push_back(sizes_of(state)); });
  const Size batch = results[0][batch_first->toBool() ? 0 : 1];
  for (const Sizes& state : std::span(results).subspan(1)) {
    if (state.size() != 3 || !is_equal(state[1], batch)) return {};
    fixed(state[0]);
    fixed(state[2]);
  }
  fixed(results[0][2]);
  results[0][2] = results[1][2] * (call.named("bidirectional")->toBool() ? 2 : 1);
  return results;
}

// (input, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
ResultSizes convolution(const OperatorCall& call) {
  const Sizes input = sizes_of(call.tensor(0));
  const Sizes weight = sizes_of(call.tensor(1));
  if (weight.size() < 3 || weight.size() != input.size()) return {};
  const std::size_t spatial = weight.size() - 2;
  const auto argument = [&](int index) { return per_dimension(&call.args[index], spatial, Sizes(spatial)); };
  const Sizes stride = argument(3);
  const Sizes padding = argument(4);
  const Sizes dilation = argument(5);
  const Sizes extra = argument(7);
  const bool transposed = call.args[6].toBool();
  const Size groups = size_in(call.args[8]);

  Sizes sizes{input[0], transposed ? weight[1] * groups : weight[0]};
  if (!is_equal(input[1], transposed ? weight[0] : weight[1] * groups) || !have_sizes(call, 2, 2, {sizes[1]}))
    return {};
  for (std::size_t i = 0; i < spatial; ++i) {
    if (fixed(stride[i]) <= 0 || is_less(padding[i], 0)) return {};
    const Size reach = dilation[i] * (weight[i + 2] - 1) + 1 - 2 * padding[i];
    const Size& size = input[i + 2];
    sizes.push_back(transposed ? (size - 1) * stride[i] + reach + extra[i] : (size - reach) / stride[i] + 1);
    if (is_less(sizes.back(), 1) ||
        (transposed && fixed(extra[i]) >= std::max(stride[i].hint(), fixed(dilation[i]))))
      return {};
  }
  return {sizes};
}

ResultSizes pool(const OperatorCall& call) {
  Sizes sizes = sizes_of(call.tensor(0));
  const std::size_t spatial = spatial_rank(call);
  if (sizes.size() <= spatial) return {};
  const Sizes kernel = per_dimension(call.named("kernel_size"), spatial, Sizes(spatial));
  const Sizes stride = per_dimension(call.named("stride"), spatial, kernel);
  const Sizes padding = per_dimension(call.named("padding"), spatial, Sizes(spatial));
  const Sizes dilation = per_dimension(call.named("dilation"), spatial, Sizes(spatial, 1));
  for (std::size_t i = 0; i < spatial; ++i) {
    Size& size = sizes[sizes.size() - spatial + i];
    const Size room = size + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1;
    Size last = room / stride[i];
    if (call.named("ceil_mode")->toBool()) {
      // No window may start in the padding at the end.
      last = combine(SizeOp::Min, ceil_divide(room, stride[i]), (size + padding[i] - 1) / stride[i]);
    }
    size = last + 1;
  }
  return {sizes};
}

ResultSizes resample(const OperatorCall& call) {
  Sizes sizes = sizes_of(call.tensor(0));
  const std::size_t spatial = spatial_rank(call);
  if (sizes.size() < spatial) return {};
  const std::span resampled = std::span(sizes).last(spatial);
  if (const c10::IValue& given = *call.named("output_size"); !given.isNone()) {
    if (given.toListRef().size() != spatial) return {};
    std::ranges::copy(sizes_in(given), resampled.begin());
    return {sizes};
  }
  const std::vector<double> scales = call.named("scale_factors")->toDoubleVector();
  for (std::size_t i = 0; i < spatial && i < scales.size(); ++i) {
    // Only a short binary fraction multiplies without rounding.
    constexpr std::int64_t kDenominator = 64;
    const double numerator = scales[i] * kDenominator;
    if (numerator != std::floor(numerator) || numerator > kDenominator * kDenominator) return {};
    resampled[i] = resampled[i] * static_cast<std::int64_t>(numerator) / kDenominator;
  }
  return {sizes};
}

ResultSizes grid_sample(const OperatorCall& call) {
  const Sizes input = sizes_of(call.tensor(0));
  const Sizes grid = sizes_of(call.tensor(1));
  if (input.size() != 4 || grid.size() != 4 || !is_equal(grid[0], input[0]) || !is_equal(grid[3], 2))
    return {};
  return {{input[0], input[1], grid[1], grid[2]}};
}

}  // namespace torchtrace::size_rules
