// Rules for reductions, and for the operators that are built around them: softmax and the norms.
#include <limits>
#include <numeric>

#include "fusion/recipe.h"
#include "torch/cuda_driver.h"

namespace torchtrace::fusion {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

at::DimVector dims_from(std::size_t first, const Term& x) {
  at::DimVector dims(x.sizes.size() - first);
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

// From an argument that is one dimension or a list. None, an empty list and no argument mean all.
at::DimVector dims_at(Recipe& r, int position, const Term& x) {
  r.refuse_unless(!x.sizes.empty());
  if (x.sizes.empty() || position >= r.argument_count() || !r.has(position)) return dims_from(0, x);
  const c10::IValue& given = r.constant(position);
  at::DimVector dims = given.isInt() ? at::DimVector{given.toInt()} : given.toDimVector();
  for (std::int64_t& dim : dims) dim = c10::maybe_wrap_dim(dim, std::ssize(x.sizes));
  return dims.empty() ? dims_from(0, x) : dims;
}

// The elements that a reduction of the first argument combines.
class Rows {
 public:
  Rows(Recipe& r, at::DimVector dims, const Term& x) : r_(r), dims_(std::move(dims)) {
    for (const std::int64_t dim : dims_) length_ *= x.sizes[dim];
  }

  // Follows the argument's own layout. PyTorch adds in another order where that has gaps.
  static Rows of_argument(Recipe& r, int dims_position) {
    const Expr x = r.argument(0);
    Rows rows(r, dims_at(r, dims_position, x), x);
    r.iterate_like(x);
    Size span = 1;
    for (const std::int64_t dim : rows.dims_) {
      r.refuse_unless(x.sizes[dim] == 1 || x.strides[dim] != 0);
      span += (x.sizes[dim] - 1) * x.strides[dim];
    }
    r.refuse_unless(span == rows.length_ || x.is_dense());
    return rows;
  }

  const Size& length() const { return length_; }
  bool is_last_dimension(const Term& x) const {
    return dims_.size() == 1 && dims_[0] + 1 == std::ssize(x.sizes) && x.strides.back() == 1;
  }
  Expr reduce(Op op, const Expr& x) const { return r_.reduce(op, x, dims_); }
  Expr sum(const Expr& x) const { return reduce(Op::Sum, x); }
  Expr mean(const Expr& x) const { return sum(x) / r_.number(length_); }

 private:
  Recipe& r_;
  at::DimVector dims_;
  Size length_ = 1;
};

template <Op kOp>
void reduction(Recipe& r) {
  const Rows rows = Rows::of_argument(r, 1);
  r.give(rows.reduce(kOp, r.input(0)));
  r.beats_library = kOp == Op::Sum && !rows.is_last_dimension(r.argument(0));  // as for a bias's gradient
}

template <Op kOp>
void truth(Recipe& r) {
  const Rows rows = Rows::of_argument(r, 1);
  r.give(rows.reduce(kOp, r.cast(r.argument(0), c10::kBool)));
}

// Their second argument is a dtype.
template <bool kIsMean>
void whole_sum(Recipe& r) {
  const Rows rows = Rows::of_argument(r, r.argument_count());
  r.give(kIsMean ? rows.mean(r.input(0)) : rows.sum(r.input(0)));
}

void mean(Recipe& r) {
  const Rows rows = Rows::of_argument(r, 1);
  r.give(rows.mean(r.input(0)));
}

// In float64, as PyTorch's is for several rows of float32. Its other cases round in ways of their own.
template <bool kIsRoot>
void variance(Recipe& r) {
  const Rows rows = Rows::of_argument(r, 1);
  const c10::Scalar correction = r.has(2) ? r.constant(2).toScalar() : 1;
  const Size divisor = rows.length() - correction.toLong();
  r.refuse_unless(correction.equal(correction.toLong()) && is_less(0, divisor) && r.dtype() == c10::kFloat &&
                  r.result().count() != 1);
  // Most GPUs are slow in float64.
  r.refuse_unless(!r.is_on_gpu || r.argument(0).count().hint() <= 1 << 20);
  r.beats_library = true;
  const Expr x = r.cast(r.argument(0), c10::kDouble);
  const Expr centred = x - rows.mean(x);
  const Expr result = rows.sum(centred * centred) / r.number(divisor);
  r.give(kIsRoot ? apply(Op::Sqrt, {result}) : result);
}

Expr without_largest(const Rows& rows, const Expr& x) { return x - rows.reduce(Op::Max, x); }

Expr softmax_of(const Rows& rows, const Expr& x) {
  const Expr powers = apply(Op::Exp, {without_largest(rows, x)});
  return powers * (1.0 / rows.reduce(Op::RunningSum, powers));
}

Rows softmax_rows(Recipe& r) {
  // half_to_float is an error on the CPU.
  r.refuse_unless(r.is_on_gpu || !r.constant(2).isBool() || !r.constant(2).toBool());
  return {r, dims_at(r, 1, r.result()), r.result()};
}

void softmax(Recipe& r) { r.give(softmax_of(softmax_rows(r), r.input(0))); }

// Attention's, which gives zeros for a row that is all masked.
void safe_softmax(Recipe& r) {
  const Rows rows = softmax_rows(r);
  const Expr x = r.input(0);
  const Expr is_masked = apply(Op::Equal, {rows.reduce(Op::Max, x), -kInfinity});
  r.give(where(is_masked, 0.0, softmax_of(rows, x)));
}

void log_softmax(Recipe& r) {
  const Rows rows = softmax_rows(r);
  r.refuse_unless(!is_half(r.dtype()) || r.is_on_gpu);  // whose CPU kernel rounds on the way
  const Expr shifted = without_largest(rows, r.input(0));
  r.give(shifted - apply(Op::Log, {rows.reduce(Op::RunningSum, apply(Op::Exp, {shifted}))}));
}

void log_sum_exp(Recipe& r) {
  const Rows rows = Rows::of_argument(r, 1);
  const Expr x = r.input(0);
  r.refuse_unless(!is_half(r.dtype()));  // each of whose steps rounds
  const Expr largest = rows.reduce(Op::Max, x);
  const Expr shift = where(apply(Op::Equal, {apply(Op::Abs, {largest}), kInfinity}), 0.0, largest);
  r.give(apply(Op::Log, {rows.sum(apply(Op::Exp, {x - shift}))}) + shift);
}

void euclidean_norm(Recipe& r) {
  // PyTorch keeps plain running sums here, and on longer rows their error exceeds the tolerance.
  const Rows rows = Rows::of_argument(r, 2);
  const std::int64_t longest = rows.is_last_dimension(r.argument(0)) ? 256 : 32;
  const Expr x = r.input(0);
  r.refuse_unless(r.constant(1).toScalar().equal(2) && is_at_most(rows.length(), longest));
  r.give(apply(Op::Sqrt, {rows.sum(x * x)}));
}

void mean_squared_error(Recipe& r) {
  constexpr int kNone = 0;
  constexpr int kMean = 1;
  const std::int64_t reduction = r.constant(2).toInt();
  r.refuse_unless(!is_half(r.dtype()));
  if (reduction != kNone) r.iterate_like(r.argument(0));
  const Expr error = r.input(0) - r.input(1);
  const Rows rows(r, dims_from(0, error), error);
  const Expr squares = error * error;
  r.give(reduction == kNone ? squares : reduction == kMean ? rows.mean(squares) : rows.sum(squares));
}

// The mean and the variance.
std::pair<Expr, Expr> moments_of(const Rows& rows, const Expr& x) {
  if (x.recipe->is_on_gpu) {
    const Expr mean = rows.mean(x);
    const Expr centred = x - mean;
    return {mean, rows.mean(centred * centred)};
  }
  const Expr moments = rows.reduce(x.dtype == c10::kBFloat16 ? Op::MomentsOfBFloat16 : Op::Moments, x);
  return {apply(Op::MeanOf, {moments}), apply(Op::VarianceOf, {moments})};
}

void layer_norm(Recipe& r) {
  const Expr x = r.argument(0);
  const std::size_t first_dim = x.sizes.size() - r.sizes(1).size();
  const auto [mean, variance] = moments_of({r, dims_from(first_dim, x), x}, x);
  const Expr scale = rsqrt(variance + r.constant(4).toDouble());
  const Expr normalized = is_half(x.dtype) && !r.is_on_gpu ? apply(Op::MultiplyAdd, {x, scale, -scale * mean})
                                                           : (x - mean) * scale;
  const Expr weight = r.has(2) ? r.argument(2) : 1.0;
  r.give(apply(Op::MultiplyAdd, {normalized, weight, r.has(3) ? r.argument(3) : 0.0}));
  r.give(mean);
  r.give(scale);
}

// Only a GPU has a kernel for it.
void rms_norm(Recipe& r) {
  r.refuse_unless(cuda::is_preview_on());
  const Expr x = r.argument(0);
  const Rows rows(r, dims_from(x.sizes.size() - r.sizes(1).size(), x), x);
  const double least = x.dtype == c10::kDouble ? std::numeric_limits<double>::epsilon()
                                               : std::numeric_limits<float>::epsilon();
  const Expr scale = rsqrt(rows.mean(x * x) + (r.has(3) ? r.constant(3).toDouble() : least));
  r.give(r.has(2) ? r.argument(2) * (scale * x) : scale * x);
  r.give(scale);
}

void group_norm(Recipe& r) {
  const std::int64_t groups = r.constant(6).toInt();
  const Dims shape = {r.size(3), groups, r.size(4) / groups, r.size(5)};
  r.refuse_unless(shape[2].is_constant() && !r.is_on_gpu);
  const Expr x = r.reshape(r.argument(0), shape);
  const auto channels = [&](int position) { return r.reshape(r.argument(position), {groups, shape[2], 1}); };
  // PyTorch has other formulas for what may be channels-last.
  r.refuse_unless(shape[3].hint() > 1 && groups * shape[2].hint() > 1 && r.argument(0).is_contiguous() &&
                  r.result().is_contiguous());
  r.iterate_like(r.reshape(r.result(), shape));
  const auto [mean, variance] = moments_of({r, {2, 3}, x}, x);
  const Expr inverse = r.cast(rsqrt(r.cast(variance, c10::kDouble) + r.constant(7).toDouble()), c10::kFloat);
  if (r.has(1) || r.has(2)) {
    // Spread over the rows first, so that all of this stays in one kernel.
    const Expr scale = expanded(inverse, shape) * (r.has(1) ? channels(1) : 1.0);
    r.give(apply(Op::MultiplyAdd,
                 {x, scale, apply(Op::MultiplyAdd, {scale, -mean, r.has(2) ? channels(2) : 0.0})}));
  } else {
    r.give((x - mean) * inverse);
  }
  r.give(mean);
  r.give(inverse);
}

// With running statistics. They are folded into a scale and a shift on every call, since any of them may
// change.
void batch_norm(Recipe& r) {
  r.refuse_unless(!r.constant(5).toBool() && r.has(3) && r.has(4));
  // PyTorch has another formula for strided arguments.
  r.refuse_unless(r.argument(0).strides == r.result().strides);
  for (const int position : {1, 2, 3, 4})
    r.refuse_unless(!r.has(position) || r.argument(position).is_contiguous());
  if (r.is_refused()) return;
  const Expr x = r.argument(0);
  Dims shape(x.sizes.size(), 1);
  shape[1] = x.sizes[1];
  // On a GPU, working on them again for each element costs less than another kernel.
  const auto channels = [&](int position) {
    const Expr values = r.reshape(r.argument(position), shape);
    return r.is_on_gpu ? expanded(values, x.sizes) : values;
  };
  Expr scale = rsqrt(channels(4) + r.constant(7).toDouble());
  if (r.is_on_gpu) {
    const Expr centred = x - channels(3);
    return r.give(apply(Op::MultiplyAdd,
                        {r.has(1) ? channels(1) * centred : centred, scale, r.has(2) ? channels(2) : 0.0}));
  }
  if (r.has(1)) scale = scale * channels(1);
  const Expr shift = apply(Op::MultiplyAdd, {-channels(3), scale, r.has(2) ? channels(2) : 0.0});
  r.give(apply(Op::MultiplyAdd, {x, scale, shift}));
}

const Rule kRowRules[] = {
    {"sum.dim_IntList", reduction<Op::Sum>},
    {"sum", whole_sum<false>},
    {"mean.dim", mean},
    {"mean", whole_sum<true>},
    // The indices of max.dim and min.dim are not computed, so this serves where they are unused.
    {"amax max max.dim", reduction<Op::Max>},
    {"amin min min.dim", reduction<Op::Min>},
    {"any any.dim", truth<Op::Max>},
    {"all all.dim", truth<Op::Min>},
    {"var.correction", variance<false>},
    {"std.correction", variance<true>},
    {"_softmax", softmax},
    {"_safe_softmax", safe_softmax},
    {"_log_softmax", log_softmax},
    {"logsumexp", log_sum_exp},
    {"linalg_vector_norm", euclidean_norm},
    {"mse_loss", mean_squared_error},
    {"native_layer_norm", layer_norm},
    {"_fused_rms_norm", rms_norm},
    {"native_group_norm", group_norm},
    {"native_batch_norm cudnn_batch_norm", batch_norm},
};

}  // namespace
}  // namespace torchtrace::fusion
