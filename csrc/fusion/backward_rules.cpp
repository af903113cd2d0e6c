// Rules for the operators that autograd's derivatives call.
#include <numbers>

#include "fusion/recipe.h"
#include "targets/cpu/kernel.h"
#include "torch/cuda_driver.h"

namespace torchtrace::fusion {
namespace {

// Where PyTorch's kernel rounds a half type on the way, it is left to that kernel. All of the CPU's do.
enum class OnGpu : std::uint8_t { RoundsOnTheWay, RoundsOnce };

// The gradient, and the tensor that autograd has saved.
std::pair<Expr, Expr> operands_of(Recipe& r, OnGpu kernel = OnGpu::RoundsOnTheWay) {
  const bool takes_halves = r.is_on_gpu && kernel == OnGpu::RoundsOnce && cuda::is_preview_on();
  r.refuse_unless(r.dtype() == c10::kFloat || r.dtype() == c10::kDouble ||
                  (takes_halves && is_half(r.dtype())));
  r.beats_library = true;
  return {r.input(0), r.input(1)};
}

void tanh_backward(Recipe& r) {
  const auto [gradient, y] = operands_of(r);
  r.give(gradient * apply(Op::MultiplyAdd, {-y, y, 1.0}));
}

void sigmoid_backward(Recipe& r) {
  const auto [gradient, y] = operands_of(r);
  r.give(gradient * (1.0 - y) * y);
}

void threshold_backward(Recipe& r) {
  const auto [gradient, x] = operands_of(r, OnGpu::RoundsOnce);
  r.give(where(x <= r.argument(2), 0.0, gradient));
}

void leaky_relu_backward(Recipe& r) {
  const auto [gradient, x] = operands_of(r, OnGpu::RoundsOnce);
  r.give(where(0.0 < x, gradient, gradient * r.argument(2)));
}

void silu_backward(Recipe& r) {
  const auto [gradient, x] = operands_of(r, OnGpu::RoundsOnce);
  const Expr gate = apply(Op::Sigmoid, {x});
  r.give(gradient * gate * apply(Op::MultiplyAdd, {x, 1.0 - gate, 1.0}));
}

void gelu_backward(Recipe& r) {
  using std::numbers::inv_sqrtpi;
  using std::numbers::sqrt2;
  const auto [gradient, x] = operands_of(r, OnGpu::RoundsOnce);
  r.beats_library = false;  // oneDNN's does it in one loop
  if (r.constant(2).toStringView() == "none") {
    const Expr share = apply(Op::MultiplyAdd, {apply(Op::Erf, {x * (1 / sqrt2)}), 0.5, 0.5});
    const Expr density = apply(Op::Exp, {x * x * -0.5}) * (inv_sqrtpi / sqrt2);
    return r.give(gradient * apply(Op::MultiplyAdd, {x, density, share}));
  }
  constexpr double kScale = sqrt2 * inv_sqrtpi;
  constexpr double kCubic = 0.044715;
  const Expr square = x * x;
  const Expr bend = apply(Op::Tanh, {apply(Op::MultiplyAdd, {square * x, kCubic, x}) * kScale});
  const Expr slope = apply(Op::MultiplyAdd, {square, 3 * kCubic, 1.0}) * kScale;
  const Expr through_bend = x * 0.5 * (1.0 - bend * bend) * slope;
  r.give(gradient * apply(Op::MultiplyAdd, {bend + 1.0, 0.5, through_bend}));
}

// (gradient, result, dim, input_dtype)
template <bool kIsLogarithm>
void softmax_backward(Recipe& r) {
  const auto [gradient, y] = operands_of(r, kIsLogarithm ? OnGpu::RoundsOnce : OnGpu::RoundsOnTheWay);
  r.refuse_unless(!y.sizes.empty() && r.argument(0).dtype == r.dtype());
  if (r.is_refused()) return;
  const std::int64_t dim = c10::maybe_wrap_dim(r.constant(2).toInt(), std::ssize(y.sizes));
  const Op sum = is_at_most(y.sizes[dim], kernels::kLongestWholeRow) ? Op::RunningSum : Op::Sum;
  if (kIsLogarithm)
    return r.give(apply(Op::MultiplyAdd, {apply(Op::Exp, {y}), -r.reduce(sum, gradient, dim), gradient}));
  r.give((gradient - r.reduce(sum, gradient * y, dim)) * y);
}

// (gradient, input, target, reduction)
void mse_loss_backward(Recipe& r) {
  constexpr int kMean = 1;
  const auto [gradient, x] = operands_of(r);
  const Expr count = r.cast(r.number(r.constant(3).toInt() == kMean ? x.count() : 1), c10::kDouble);
  const Expr scale =
      count.is_constant() ? Expr(2 / count.constant.toDouble()) : r.cast(2.0 / count, r.dtype());
  r.give(scale * (x - r.input(2)) * gradient);
}

// (gradient, scores, classes, weight, reduction, ignore_index, total_weight). Each class has been checked.
void nll_loss_backward(Recipe& r) {
  constexpr int kMean = 1;
  Expr gradient = operands_of(r).first;
  const Dims& shape = r.result().sizes;
  r.refuse_unless(shape.size() == 2 && !r.has(3) && r.argument(2).dtype == c10::kLong);
  if (r.is_refused()) return;
  if (!gradient.sizes.empty()) gradient = r.reshape(gradient, {shape[0], 1});
  // No column has the number -1.
  const Expr classes = r.reshape(r.argument(2), {shape[0], 1});
  const Expr chosen = where(apply(Op::Equal, {classes, r.number(r.size(5))}), r.number(-1), classes);
  const Expr step = r.constant(4).toInt() == kMean ? -(gradient / r.input(6)) : -gradient;
  // On a GPU, counting the columns again in each row costs less than reading their numbers.
  const Expr columns = r.offsets({.sizes = {r.is_on_gpu ? shape[0] : 1, shape[1]}, .strides = {0, 1}});
  r.give(where(apply(Op::Equal, {columns, chosen}), step, 0.0));
}

// (gradient, input, normalized_shape, mean, rstd, weight, bias, output_mask)
void layer_norm_backward(Recipe& r) {
  const auto [whole_gradient, whole] = operands_of(r);
  const Size width = product_of(r.sizes(2));
  const Dims shape = {product_of(std::span(whole.sizes).first(whole.sizes.size() - r.sizes(2).size())),
                      width};
  r.refuse_unless(r.result_count() == 3 && r.has(5) && r.result().is_contiguous());
  if (r.is_refused()) return;
  const Term target = r.reshape(r.result(), shape);
  r.iterate_like(target);
  const Expr gradient = r.reshape(whole_gradient, shape);
  const Expr scale = r.reshape(r.input(4), {shape[0], 1});
  const auto normalize = [&, x = r.reshape(whole, shape)] {
    return (x - r.reshape(r.input(3), {shape[0], 1})) * scale;
  };
  const auto mean_of = [&](const Expr& x) { return r.reduce(Op::Sum, x, 1) / r.number(width); };

  const Expr normalized = normalize();
  const Expr weighted = gradient * r.reshape(r.input(5), {1, width});
  const Expr result = (weighted - mean_of(weighted) - normalized * mean_of(weighted * normalized)) * scale;
  // Computing it again costs less than a trip through memory.
  const Expr of_weight = r.reduce(Op::Sum, gradient * normalize(), 0);
  const Expr of_bias = r.reduce(Op::Sum, gradient, 0);
  r.give(result);
  r.give(of_weight);
  r.give(of_bias);
}

// (gradient, input_sizes, dim, start, end, step)
void slice_backward(Recipe& r) {
  const Term& result = r.result();
  const Expr gradient = r.input(0);
  const std::size_t dim = c10::maybe_wrap_dim(r.constant(2).toInt(), std::ssize(result.sizes));
  const Size start = is_less(r.size(3), 0) ? r.size(3) + result.sizes[dim] : r.size(3);
  const Size end = start + gradient.sizes[dim];
  r.refuse_unless(r.size(5) == 1 && is_at_most(0, start) && is_at_most(end, result.sizes[dim]) &&
                  gradient.count() != 0);
  if (r.is_refused()) return;
  const Size rest = settled(result.sizes[dim] - end);
  if (start != 0) r.write(narrowed(result, dim, 0, settled(start)), 0.0);
  if (rest != 0) r.write(narrowed(result, dim, end, rest), 0.0);
  r.write(narrowed(result, dim, start, gradient.sizes[dim]), gradient);
}

const Rule kBackwardRules[] = {
    {"tanh_backward", tanh_backward},
    {"sigmoid_backward", sigmoid_backward},
    {"threshold_backward", threshold_backward},
    {"leaky_relu_backward", leaky_relu_backward},
    {"silu_backward", silu_backward},
    {"gelu_backward", gelu_backward},
    {"_softmax_backward_data", softmax_backward<false>},
    {"_log_softmax_backward_data", softmax_backward<true>},
    {"mse_loss_backward", mse_loss_backward},
    {"nll_loss_backward", nll_loss_backward},
    {"native_layer_norm_backward", layer_norm_backward},
    {"slice_backward", slice_backward},
};

}  // namespace
}  // namespace torchtrace::fusion
