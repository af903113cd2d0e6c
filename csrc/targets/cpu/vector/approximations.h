// tanh and erf in float32, several times as fast as at::vec's and within 4e-7 of the true value, relatively.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <array>
#include <limits>

namespace torchtrace::kernels::CPU_CAPABILITY {

using Floats = at::vec::Vectorized<float>;

template <std::size_t kTerms>
[[gnu::always_inline]] inline Floats polynomial(Floats x, const std::array<float, kTerms>& highest_first) {
  Floats result(highest_first[0]);
  for (std::size_t i = 1; i < kTerms; ++i) result = at::vec::fmadd(result, x, Floats(highest_first[i]));
  return result;
}

// x p(x²) / q(x²), for an odd function that rounds to ±1 from `limit` on. The coefficients are minimax fits
// of the relative error up to the limit.
template <std::size_t kTerms>
[[gnu::always_inline]] inline Floats saturating(Floats x, float limit, const std::array<float, kTerms>& p,
                                                const std::array<float, kTerms>& q) {
  // Reaching ±1 any earlier would turn log(1 - tanh(x)) infinite where eager's is not.
  constexpr float kBelowOne = 1 - std::numeric_limits<float>::epsilon() / 2;
  const Floats square = x * x;
  const Floats is_saturated = square >= Floats(limit * limit);
  const Floats ratio = x * polynomial(square, p) / polynomial(square, q);
  const Floats bound = Floats::blendv(Floats(kBelowOne), Floats(1), is_saturated);
  return at::vec::clamp(Floats::blendv(ratio, x, is_saturated), bound.neg(), bound);
}

[[gnu::always_inline]] inline Floats fast_tanh(Floats x) {
  return saturating<5>(x, 9.010913, {1.335463e-08, 2.0609057e-05, 0.0034955866, 0.13381024, 1},
                       {7.7765446e-07, 0.0003285632, 0.025876977, 0.4671434, 1});
}

[[gnu::always_inline]] inline Floats fast_erf(Floats x) {
  return saturating<6>(x, 3.92,
                       {2.050083e-06, 0.00028488395, 0.0037656599, 0.052748855, 0.19040743, 1.1283791},
                       {3.8091734e-05, 0.0011625463, 0.014969301, 0.114109516, 0.5020769, 1});
}

inline at::vec::Vectorized<double> fast_tanh(at::vec::Vectorized<double> x) { return x.tanh(); }
inline at::vec::Vectorized<double> fast_erf(at::vec::Vectorized<double> x) { return x.erf(); }

}  // namespace torchtrace::kernels::CPU_CAPABILITY
