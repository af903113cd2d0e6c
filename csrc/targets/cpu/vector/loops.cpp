// The table of loops. CMake compiles it once for each instruction set, naming the set in CPU_CAPABILITY and
// the function in FIND_LOOP. Nothing here may run before that function is called: the CPU may lack the set.
#include "targets/cpu/loops.h"

#include <bit>
#include <numbers>

#include "targets/cpu/vector/approximations.h"
#include "targets/cpu/vector/halves.h"
#include "targets/cpu/vector/pointwise.h"
#include "targets/cpu/vector/reductions.h"
#include "targets/cpu/vector/strided.h"

namespace torchtrace::kernels {
namespace {

using namespace CPU_CAPABILITY;

template <typename V>
[[gnu::always_inline]] inline V gelu_factor(V x) {
  return V(1) + fast_erf(x * V(std::numbers::sqrt2 / 2));
}

template <typename V>
[[gnu::always_inline]] inline V gelu_factor_by_tanh(V x) {
  return V(1) +
         fast_tanh(V(std::numbers::sqrt2 * std::numbers::inv_sqrtpi) * (x + V(0.044715) * (x * x * x)));
}

template <typename T>
Loop float_loop(Op op) {
  using V = at::vec::Vectorized<T>;
  switch (op) {
    case Op::Neg: return vector_loop<T, 1>([](V x) { return x.neg(); });
    case Op::Abs: return vector_loop<T, 1>([](V x) { return x.abs(); });
    case Op::Sqrt: return vector_loop<T, 1>([](V x) { return x.sqrt(); });
    case Op::Exp: return vector_loop<T, 1>([](V x) { return x.exp(); });
    case Op::Exp2: return vector_loop<T, 1>([](V x) { return x.exp2(); });
    case Op::Expm1: return vector_loop<T, 1>([](V x) { return x.expm1(); });
    case Op::Log: return vector_loop<T, 1>([](V x) { return x.log(); });
    case Op::Log2: return vector_loop<T, 1>([](V x) { return x.log2(); });
    case Op::Log10: return vector_loop<T, 1>([](V x) { return x.log10(); });
    case Op::Log1p: return vector_loop<T, 1>([](V x) { return x.log1p(); });
    case Op::Sin: return vector_loop<T, 1>([](V x) { return x.sin(); });
    case Op::Cos: return vector_loop<T, 1>([](V x) { return x.cos(); });
    case Op::Tan: return vector_loop<T, 1>([](V x) { return x.tan(); });
    case Op::Tanh: return vector_loop<T, 1>([](V x) { return fast_tanh(x); });
    case Op::Atan: return vector_loop<T, 1>([](V x) { return x.atan(); });
    case Op::Erf: return vector_loop<T, 1>([](V x) { return fast_erf(x); });
    case Op::Sigmoid: return vector_loop<T, 1>([](V x) { return V(1) / (V(1) + x.neg().exp()); });
    case Op::Silu: return vector_loop<T, 1>([](V x) { return x / (V(1) + x.neg().exp()); });
    case Op::Gelu: return vector_loop<T, 1>([](V x) { return x * V(0.5) * gelu_factor(x); });
    case Op::GeluTanh: return vector_loop<T, 1>([](V x) { return x * V(0.5) * gelu_factor_by_tanh(x); });
    case Op::GeluOverflowing:
      return vector_loop<T, 1>([](V x) { return x * gelu_factor(x) * V(0.5) + x * V(0); });
    case Op::Floor: return vector_loop<T, 1>([](V x) { return x.floor(); });
    case Op::Ceil: return vector_loop<T, 1>([](V x) { return x.ceil(); });
    case Op::Round: return vector_loop<T, 1>([](V x) { return x.round(); });
    case Op::Trunc: return vector_loop<T, 1>([](V x) { return x.trunc(); });
    case Op::Add: return vector_loop<T, 2>([](V x, V y) { return x + y; });
    case Op::Sub: return vector_loop<T, 2>([](V x, V y) { return x - y; });
    case Op::Mul: return vector_loop<T, 2>([](V x, V y) { return x * y; });
    case Op::Div: return vector_loop<T, 2>([](V x, V y) { return x / y; });
    case Op::Pow: return vector_loop<T, 2>([](V x, V y) { return x.pow(y); });
    case Op::Atan2: return vector_loop<T, 2>([](V x, V y) { return x.atan2(y); });
    case Op::Maximum: return vector_loop<T, 2>([](V x, V y) { return at::vec::maximum(x, y); });
    case Op::Minimum: return vector_loop<T, 2>([](V x, V y) { return at::vec::minimum(x, y); });
    case Op::AtLeast: return vector_loop<T, 2>([](V x, V bound) { return at::vec::clamp_min(x, bound); });
    case Op::AtMost: return vector_loop<T, 2>([](V x, V bound) { return at::vec::clamp_max(x, bound); });
    case Op::MultiplyAdd: return vector_loop<T, 3>([](V x, V y, V z) { return at::vec::fmadd(x, y, z); });
    case Op::Sum: return sum<T>;
    case Op::RunningSum: return running_sum<T>;
    default: return nullptr;
  }
}

Loop float32_loop(Op op) {
  if (op == Op::Moments) return moments;
  if (op == Op::MomentsOfBFloat16) return moments_of_bfloat16;
  if (op == Op::ToBFloat16) return element_loop<std::uint16_t, float>([](float x) { return to_bfloat16(x); });
  return op == Op::ToFloat16 ? to_float16 : float_loop<float>(op);
}

// Unsigned, since PyTorch's integers wrap around.
Loop integer_loop(Op op) {
  using U = std::uint64_t;
  using S = std::int64_t;
  switch (op) {
    case Op::Neg: return element_loop<U, U>([](U x) { return -x; });
    case Op::Abs: return element_loop<U, U>([](U x) { return static_cast<S>(x) < 0 ? -x : x; });
    case Op::Add: return element_loop<U, U, U>([](U x, U y) { return x + y; });
    case Op::Sub: return element_loop<U, U, U>([](U x, U y) { return x - y; });
    case Op::Mul: return element_loop<U, U, U>([](U x, U y) { return x * y; });
    case Op::MultiplyAdd: return element_loop<U, U, U, U>([](U x, U y, U z) { return x * y + z; });
    case Op::And: return element_loop<U, U, U>([](U x, U y) { return x & y; });
    case Op::Or: return element_loop<U, U, U>([](U x, U y) { return x | y; });
    case Op::Xor: return element_loop<U, U, U>([](U x, U y) { return x ^ y; });
    case Op::Maximum:
    case Op::AtLeast: return element_loop<S, S, S>([](S x, S y) { return x < y ? y : x; });
    case Op::Minimum:
    case Op::AtMost: return element_loop<S, S, S>([](S x, S y) { return y < x ? y : x; });
    case Op::Sum: return sum<U>;
    case Op::Iota: return iota;
    case Op::ToUInt8:
    case Op::ToInt8: return element_loop<std::uint8_t, U>([](U x) { return x; });
    case Op::ToInt16: return element_loop<std::uint16_t, U>([](U x) { return x; });
    case Op::ToInt32: return element_loop<std::uint32_t, U>([](U x) { return x; });
    case Op::MeanOf: return element_loop<float, U>([](U x) { return std::bit_cast<Moments>(x).mean; });
    case Op::VarianceOf:
      return element_loop<float, U>([](U x) { return std::bit_cast<Moments>(x).variance; });
    default: return nullptr;
  }
}

Loop bool_loop(Op op) {
  switch (op) {
    case Op::And: return element_loop<Bool, Bool, Bool>([](Bool x, Bool y) { return (x != 0) & (y != 0); });
    case Op::Or: return element_loop<Bool, Bool, Bool>([](Bool x, Bool y) { return (x | y) != 0; });
    case Op::Xor: return element_loop<Bool, Bool, Bool>([](Bool x, Bool y) { return (x != 0) != (y != 0); });
    default: return nullptr;
  }
}

// These only move bits, so types of one width share them.
template <typename T>
Loop moving_loop(Op op) {
  switch (op) {
    case Op::Copy: return element_loop<T, T>([](T x) { return x; });
    case Op::Gather: return gather<T>;
    case Op::Scatter: return scatter<T>;
    case Op::Take: return take<T>;
    default: return nullptr;
  }
}

template <typename T>
Loop narrow_integer_loop(Op op) {
  if (op == Op::ToInt64) return element_loop<std::int64_t, T>([](T x) { return x; });
  return moving_loop<std::make_unsigned_t<T>>(op);
}

template <typename T>
Loop loop_for(Op op, Loop (*of_its_own)(Op)) {
  if (const Loop loop = moving_loop<T>(op)) return loop;
  switch (op) {
    case Op::Where: return element_loop<T, Bool, T, T>([](Bool is_x, T x, T y) { return is_x != 0 ? x : y; });
    case Op::Equal: return element_loop<Bool, T, T>([](T x, T y) { return value_of(x) == value_of(y); });
    case Op::NotEqual: return element_loop<Bool, T, T>([](T x, T y) { return value_of(x) != value_of(y); });
    case Op::Less: return element_loop<Bool, T, T>([](T x, T y) { return value_of(x) < value_of(y); });
    case Op::LessEqual: return element_loop<Bool, T, T>([](T x, T y) { return value_of(x) <= value_of(y); });
    case Op::ToBool: return element_loop<Bool, T>([](T x) { return value_of(x) != 0; });
    case Op::ToInt64:
      return element_loop<std::int64_t, T>([](T x) { return static_cast<std::int64_t>(value_of(x)); });
    case Op::ToFloat32: return element_loop<float, T>([](T x) { return static_cast<float>(value_of(x)); });
    case Op::ToFloat64: return element_loop<double, T>([](T x) { return static_cast<double>(value_of(x)); });
    case Op::Max: return reduce<Extremum<T, true>>;
    case Op::Min: return reduce<Extremum<T, false>>;
    default: return of_its_own(op);
  }
}

}  // namespace

Loop FIND_LOOP(Op op, Type operands) {
  switch (operands) {
    case Type::Bool: return loop_for<Bool>(op, bool_loop);
    case Type::Int64: return loop_for<std::int64_t>(op, integer_loop);
    case Type::Float32: return loop_for<float>(op, float32_loop);
    case Type::Float64: return loop_for<double>(op, float_loop<double>);
    case Type::UInt8: return narrow_integer_loop<std::uint8_t>(op);
    case Type::Int8: return narrow_integer_loop<std::int8_t>(op);
    case Type::Int16: return narrow_integer_loop<std::int16_t>(op);
    case Type::Int32: return narrow_integer_loop<std::int32_t>(op);
    case Type::Float16: return op == Op::ToFloat32 ? from_float16 : moving_loop<std::uint16_t>(op);
    case Type::BFloat16:
      if (op != Op::ToFloat32) return moving_loop<std::uint16_t>(op);
      return element_loop<float, std::uint16_t>([](std::uint16_t x) { return from_bfloat16(x); });
  }
  return nullptr;
}

}  // namespace torchtrace::kernels
