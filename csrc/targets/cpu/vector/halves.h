// Conversions between float32 and the two half types.
#pragma once

#include <ATen/cpu/vec/functional.h>

#include <bit>

#include "targets/cpu/vector/pointwise.h"

namespace torchtrace::kernels::CPU_CAPABILITY {

[[gnu::always_inline]] inline float from_bfloat16(std::uint16_t bits) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16);
}

// To the nearest, and to even from a tie.
[[gnu::always_inline]] inline std::uint16_t to_bfloat16(float value) {
  constexpr std::uint32_t kNaN = 0x7fc00000;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return (value != value ? kNaN : bits + 0x7fff + (bits >> 16 & 1)) >>
         16;  // NOLINT(misc-redundant-expression)
}

// The compiler won't vectorize float16's, so these convert two vectors of floats at a time.
template <typename From, typename To, typename Convert>
[[gnu::always_inline]] inline void convert_blocks(const Tile& tile, Convert convert) {
  constexpr int kWidth = at::vec::Vectorized<c10::Half>::size();
  Operand<From, kWidth> operand;
  Cursor<From> cursor = operand.start(tile, 0);
  To* const result = static_cast<To*>(tile.result);
  const int rest = tile.count % kWidth;
  for (std::int64_t i = 0; i < tile.count - rest; i += kWidth, cursor.advance())
    convert(cursor.data, result + i);
  for (int i = 0; i < rest; ++i) result[tile.count - rest + i] = static_cast<To>(cursor.data[i]);
}

inline void from_float16(const Tile& tile) {
  convert_blocks<c10::Half, float>(tile, [](const c10::Half* from, float* to) {
    const auto [low, high] =
        at::vec::convert_to_float<c10::Half>(at::vec::Vectorized<c10::Half>::loadu(from));
    low.store(to);
    high.store(to + low.size());
  });
}

inline void to_float16(const Tile& tile) {
  using Vector = at::vec::Vectorized<float>;
  convert_blocks<float, c10::Half>(tile, [](const float* from, c10::Half* to) {
    at::vec::convert_from_float<c10::Half>(Vector::loadu(from), Vector::loadu(from + Vector::size()))
        .store(to);
  });
}

}  // namespace torchtrace::kernels::CPU_CAPABILITY
