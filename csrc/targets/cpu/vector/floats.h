// Vectors of float32, to and from any floating type. Each instruction set has a namespace of its own, or the
// linker could give one's code to another.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>

namespace torchtrace::kernels::CPU_CAPABILITY {

using Vector = at::vec::Vectorized<float>;

inline constexpr std::int64_t kLanes = Vector::size();

constexpr std::int64_t divide_up(std::int64_t count, std::int64_t size) { return (count + size - 1) / size; }
constexpr std::int64_t round_up(std::int64_t count, std::int64_t size) {
  return divide_up(count, size) * size;
}

template <typename T>
[[gnu::always_inline]] inline Vector load_floats(const T* data) {
  if constexpr (std::is_same_v<T, float>) {
    return Vector::loadu(data);
  } else {
    Vector vector;
    at::vec::load_to_float(data, vector);
    return vector;
  }
}

// Lanes from `count` on are zero.
template <typename T>
[[gnu::always_inline]] inline Vector load_floats(const T* data, std::int64_t count) {
  if (count >= kLanes) return load_floats(data);
  if (count <= 0) return {0.0F};
  if constexpr (std::is_same_v<T, float>) {
    return Vector::loadu(data, count);
  } else {
    return std::get<0>(at::vec::convert_to_float<T>(at::vec::Vectorized<T>::loadu(data, count)));
  }
}

template <typename T>
[[gnu::always_inline]] inline void store_rounded(Vector vector, T* data, std::int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    vector.store(data, std::min(count, kLanes));
  } else {
    at::vec::convert_from_float<T>(vector, vector).store(data, std::min(count, kLanes));
  }
}

// Unrolled from the start, so that the vectors stay in registers.
template <int kCount, typename Make>
[[gnu::always_inline]] inline std::array<Vector, kCount> vectors_from(Make make) {
  return [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    return std::array{make(kIndices)...};
  }(std::make_integer_sequence<int, kCount>());
}

}  // namespace torchtrace::kernels::CPU_CAPABILITY
