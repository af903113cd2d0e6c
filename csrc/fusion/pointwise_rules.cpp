// Rules for the operators that compute each element by itself. Each rounds in the steps that PyTorch's kernel
// does.
#include <ATen/Context.h>
#include <ATen/ops/full.h>
#include <ATen/ops/gelu.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "fusion/recipe.h"
#include "torch/layout.h"

namespace torchtrace::fusion {
namespace {

bool is_number(const Expr& x, double value) {
  return x.is_number && x.is_constant() && !x.constant.isComplex() && x.constant.toDouble() == value;
}

template <Op kOp>
void unary(Recipe& r) {
  r.give(apply(kOp, {r.input(0)}));
}

// Ours takes a fraction of the time that Sleef's does.
template <Op kOp>
void approximated(Recipe& r) {
  unary<kOp>(r);
  r.beats_library = r.dtype() == c10::kFloat;
}

template <Op kOp>
void binary(Recipe& r) {
  r.give(apply(kOp, {r.input(0), r.input(1)}));
}

template <Op kOp, bool kIsSwapped = false>
void compare(Recipe& r) {
  const Expr x = r.argument(kIsSwapped ? 1 : 0);
  const Expr y = r.argument(kIsSwapped ? 0 : 1);
  const c10::ScalarType dtype = common_dtype(x, y);
  r.give(apply(kOp, {r.cast(x, dtype), r.cast(y, dtype)}));
}

template <Op kOp>
void logical(Recipe& r) {
  r.give(apply(kOp, {r.cast(r.argument(0), c10::kBool), r.cast(r.argument(1), c10::kBool)}));
}

// On a GPU a number keeps its float32 value beside a half type.
Expr term_at(Recipe& r, int position) {
  const Expr x = r.argument(position);
  return r.is_on_gpu && x.is_number && is_half(r.dtype()) ? r.cast(x, c10::kFloat) : r.input(position);
}

// x + alpha * y, or x - alpha * y.
template <Op kOp, bool kIsSwapped = false>
void add(Recipe& r) {
  const Expr x = term_at(r, kIsSwapped ? 1 : 0);
  const Expr y = term_at(r, kIsSwapped ? 0 : 1);
  const Expr alpha = r.argument(2);
  // On the CPU the vectors and the tails of a half type round differently.
  r.refuse_unless(is_number(alpha, 1) || !is_half(r.dtype()) || r.is_on_gpu);
  r.give(is_number(alpha, 1) ? apply(kOp, {x, y})
                             : apply(Op::MultiplyAdd, {kOp == Op::Add ? y : -y, alpha, x}));
}

// On the CPU, a single multiplier or divisor of a half type keeps its float32 value. A GPU multiplies by the
// reciprocal of a number.
template <Op kOp>
void scale(Recipe& r) {
  const Expr y = r.argument(1);
  if (r.is_on_gpu && kOp == Op::Div && y.is_number) {
    const Expr inverse = y.is_constant() ? Expr(1 / y.constant.toDouble()) : 1.0 / r.cast(y, c10::kDouble);
    return r.give(r.input(0) * r.cast(inverse, wide_dtype(r.dtype())));
  }
  if (r.is_on_gpu) return r.give(apply(kOp, {term_at(r, 0), term_at(r, 1)}));
  r.give(
      apply(kOp, {r.input(0), is_half(r.dtype()) && y.count() == 1 ? r.cast(y, c10::kFloat) : r.input(1)}));
}

void power(Recipe& r) {
  const Expr x = r.input(0);
  const Expr exponent = r.argument(1);
  // PyTorch picks its formula by the exponent's value, and they differ at -0 and -inf.
  r.refuse_unless(!exponent.is_number || exponent.is_constant());
  if (is_number(exponent, 1)) return r.give(x);
  if (is_number(exponent, 2)) return r.give(x * x);
  r.refuse_unless(r.dtype() != c10::kHalf);  // which has none of these formulas
  if (is_number(exponent, 3)) return r.give(r.cast(x * x, r.dtype()) * x);
  if (is_number(exponent, 0.5)) return r.give(apply(Op::Sqrt, {x}));
  if (is_number(exponent, -0.5)) return r.give(rsqrt(x));
  if (is_number(exponent, -1)) return r.give(1.0 / x);
  if (is_number(exponent, -2)) return r.give(1.0 / r.cast(x * x, r.dtype()));
  // Some of PyTorch's loops keep the exponent as a double.
  r.refuse_unless(!exponent.is_number || is_number(exponent, r.input(1).constant.toDouble()));
  r.give(apply(Op::Pow, {x, r.input(1)}));
}

Expr bounded(Recipe& r, const Expr& x, int position, bool is_lower) {
  if (!r.has(position)) return x;
  const Expr bound = r.input(position);
  if (r.argument(position).is_number && bound.is_constant() && !std::isnan(bound.constant.toDouble()))
    return apply(is_lower ? Op::AtLeast : Op::AtMost, {x, bound});
  return apply(is_lower ? Op::Maximum : Op::Minimum, {x, bound});
}

Expr relu6_of_shifted(const Expr& x) { return apply(Op::AtMost, {apply(Op::AtLeast, {x + 3.0, 0.0}), 6.0}); }

// PyTorch hands contiguous tensors to oneDNN, whose kernel depends on the CPU.
bool gelu_loses_infinity(const Term& x) {
  if (x.dtype == c10::kDouble || !c10::isFloatingType(x.dtype) || x.count() == 1 || !x.is_contiguous() ||
      !at::globalContext().userEnabledMkldnn()) {
    return false;
  }
  thread_local std::map<c10::ScalarType, bool> loses;
  const auto [entry, is_new] = loses.try_emplace(x.dtype);
  if (is_new) entry->second = std::isnan(at::gelu(at::full({2}, INFINITY, x.dtype))[0].item<float>());
  return entry->second;
}

void gelu(Recipe& r) {
  const Expr x = r.input(0);
  const bool is_exact = r.constant(1).toStringView() == "none";
  const bool overflows = is_exact && !r.is_on_gpu && gelu_loses_infinity(x);
  // With an odd stride in a dimension of size 1, oneDNN's kernel depends on what it has cached.
  r.refuse_unless(!overflows ||
                  std::ranges::equal(x.strides, contiguous_strides({x.sizes.begin(), x.sizes.end()})));
  r.give(apply(!is_exact ? Op::GeluTanh : overflows ? Op::GeluOverflowing : Op::Gelu, {x}));
}

void softplus(Recipe& r) {
  const Expr x = r.input(0);
  const Expr scaled = x * r.argument(1);
  r.give(where(r.argument(2) < scaled, x, apply(Op::Log1p, {apply(Op::Exp, {scaled})}) / r.argument(1)));
}

void elu(Recipe& r) {
  const Expr x = r.input(0);
  const Expr negative =
      apply(Op::Expm1, {x * r.argument(3)}) * (r.cast(r.argument(1), wide_dtype(r.dtype())) * r.argument(2));
  r.give(where(0.0 < x, x * r.argument(2), negative));
}

// From the nearer end, so that weights of 0 and 1 are exact.
void lerp(Recipe& r) {
  const Expr start = r.input(0);
  const Expr end = r.input(1);
  const Expr weight = r.argument(2).is_number ? r.cast(r.argument(2), wide_dtype(r.dtype())) : r.input(2);
  const Expr is_small = apply(Op::Abs, {weight}) < 0.5;
  r.give(apply(Op::MultiplyAdd,
               {where(is_small, weight, weight - 1.0), end - start, where(is_small, start, end)}));
}

void sign(Recipe& r) {
  const Expr x = r.input(0);
  r.give(r.cast(0.0 < x, r.dtype()) - r.cast(x < 0.0, r.dtype()));
}

void bitwise_not(Recipe& r) { r.give(apply(Op::Xor, {r.input(0), r.dtype() == c10::kBool ? 1.0 : -1.0})); }

const Rule kPointwiseRules[] = {
    {"abs", unary<Op::Abs>},
    {"atan", unary<Op::Atan>},
    {"ceil", unary<Op::Ceil>},
    {"cos", unary<Op::Cos>},
    {"erf", approximated<Op::Erf>},
    {"exp", unary<Op::Exp>},
    {"exp2", unary<Op::Exp2>},
    {"expm1", unary<Op::Expm1>},
    {"floor", unary<Op::Floor>},
    {"log", unary<Op::Log>},
    {"log10", unary<Op::Log10>},
    {"log1p", unary<Op::Log1p>},
    {"log2", unary<Op::Log2>},
    {"neg", unary<Op::Neg>},
    {"round", unary<Op::Round>},
    {"sigmoid", unary<Op::Sigmoid>},
    {"silu", unary<Op::Silu>},
    {"sin", unary<Op::Sin>},
    {"sqrt", unary<Op::Sqrt>},
    {"tan", unary<Op::Tan>},
    {"tanh", approximated<Op::Tanh>},
    {"trunc", unary<Op::Trunc>},
    {"reciprocal", [](Recipe& r) { r.give(1.0 / r.input(0)); }},
    {"rsqrt", [](Recipe& r) { r.give(rsqrt(r.input(0))); }},
    {"sign sgn", sign},

    {"add.Tensor add.Scalar", add<Op::Add>},
    {"sub.Tensor sub.Scalar", add<Op::Sub>},
    {"rsub.Tensor rsub.Scalar", add<Op::Sub, true>},
    {"mul.Tensor mul.Scalar", scale<Op::Mul>},
    {"div.Tensor div.Scalar", scale<Op::Div>},
    {"atan2", binary<Op::Atan2>},
    {"maximum", binary<Op::Maximum>},
    {"minimum", binary<Op::Minimum>},
    {"pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar pow.Tensor", power},
    {"addcmul",
     [](Recipe& r) { r.give(apply(Op::MultiplyAdd, {r.argument(3) * r.input(1), r.input(2), r.input(0)})); }},
    {"addcdiv", [](Recipe& r) { r.give(r.input(0) + r.argument(3) * r.input(1) / r.input(2)); }},
    {"lerp.Scalar lerp.Tensor", lerp},

    {"eq.Tensor eq.Scalar", compare<Op::Equal>},
    {"ne.Tensor ne.Scalar", compare<Op::NotEqual>},
    {"lt.Tensor lt.Scalar", compare<Op::Less>},
    {"le.Tensor le.Scalar", compare<Op::LessEqual>},
    {"gt.Tensor gt.Scalar", compare<Op::Less, true>},
    {"ge.Tensor ge.Scalar", compare<Op::LessEqual, true>},
    {"isnan", [](Recipe& r) { r.give(apply(Op::NotEqual, {r.argument(0), r.argument(0)})); }},
    {"logical_and", logical<Op::And>},
    {"logical_or", logical<Op::Or>},
    {"logical_xor", logical<Op::Xor>},
    {"logical_not", [](Recipe& r) { r.give(apply(Op::Equal, {r.argument(0), 0.0})); }},
    {"bitwise_and.Tensor bitwise_and.Scalar", binary<Op::And>},
    {"bitwise_or.Tensor bitwise_or.Scalar", binary<Op::Or>},
    {"bitwise_xor.Tensor bitwise_xor.Scalar", binary<Op::Xor>},
    {"bitwise_not", bitwise_not},

    {"where.self", [](Recipe& r) { r.give(where(r.argument(0), r.input(1), r.input(2))); }},
    {"masked_fill.Scalar", [](Recipe& r) { r.give(where(r.argument(1), r.input(2), r.input(0))); }},
    {"clamp clamp.Tensor hardtanh",
     [](Recipe& r) { r.give(bounded(r, bounded(r, r.input(0), 1, true), 2, false)); }},
    {"clamp_min clamp_min.Tensor", [](Recipe& r) { r.give(bounded(r, r.input(0), 1, true)); }},
    {"clamp_max clamp_max.Tensor", [](Recipe& r) { r.give(bounded(r, r.input(0), 1, false)); }},

    {"relu", [](Recipe& r) { r.give(apply(Op::AtLeast, {r.input(0), 0.0})); }},
    {"leaky_relu",
     [](Recipe& r) { r.give(where(0.0 < r.input(0), r.input(0), r.input(0) * r.argument(1))); }},
    {"threshold", [](Recipe& r) { r.give(where(r.input(0) <= r.argument(1), r.input(2), r.input(0))); }},
    {"hardsigmoid", [](Recipe& r) { r.give(relu6_of_shifted(r.input(0)) / 6.0); }},
    {"hardswish", [](Recipe& r) { r.give(r.input(0) * relu6_of_shifted(r.input(0)) / 6.0); }},
    {"mish",
     [](Recipe& r) {
       r.give(r.input(0) * apply(Op::Tanh, {apply(Op::Log1p, {apply(Op::Exp, {r.input(0)})})}));
     }},
    {"elu", elu},
    {"gelu", gelu},
    {"softplus", softplus},
};

}  // namespace
}  // namespace torchtrace::fusion
