// Turns a function of vectors, or of single elements, into a loop over a tile.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <cstring>
#include <type_traits>
#include <utility>

#include "targets/cpu/loops.h"

// Each instruction set has its own namespace, or the linker could give one set's code to another.
namespace torchtrace::kernels::CPU_CAPABILITY {

// Any byte but 0 is true, as in a mask that was viewed from bytes.
using Bool = std::uint8_t;

template <typename T>
[[gnu::always_inline]] inline T value_of(T element) {
  return std::is_same_v<T, Bool> ? static_cast<T>(element != 0) : element;
}

// Steps through an operand a block at a time. It is passed by value, so that it stays in registers.
template <typename T>
struct Cursor {
  const T* data;
  std::int64_t step;

  [[gnu::always_inline]] void advance() { data += step; }
};

// A uniform operand is one block that is read again and again.
template <typename T, int kWidth>
class Operand {
 public:
  Operand() {}  // with "= default", a temporary would be filled with zeros

  [[gnu::always_inline]] Cursor<T> start(const Tile& tile, int position) {
    const T* const data = static_cast<const T*>(tile.operands[position]);
    if (!tile.is_uniform[position]) return {data, kWidth};
    const T value = *data;
    for (T& element : block_) element = value;
    return {block_, 0};
  }

 private:
  alignas(64) T block_[kWidth];
};

template <typename T, typename Function, typename... Cursors>
[[gnu::always_inline]] inline void map_vectors(const Tile& tile, Cursors... cursors) {
  using Vector = at::vec::Vectorized<T>;
  constexpr int kWidth = Vector::size();
  T* const result = static_cast<T*>(tile.result);
  const T* const upcoming = static_cast<const T*>(tile.upcoming);
  const int rest = tile.count % kWidth;
  const std::int64_t whole = tile.count - rest;
#pragma GCC unroll 2
  for (std::int64_t i = 0; i < whole; i += kWidth, (cursors.advance(), ...)) {
    __builtin_prefetch(upcoming + i);
    Function()(Vector::loadu(cursors.data)...).store(result + i);
  }
  if (rest > 0) Function()(Vector::loadu(cursors.data, rest)...).store(result + whole, rest);
}

// For a function of at::vec::Vectorized<T>.
template <typename T, int kArity, typename Function>
Loop vector_loop(Function /*function*/) {
  return [](const Tile& tile) {
    [&]<int... kPositions>(std::integer_sequence<int, kPositions...>) {
      map_vectors<T, Function>(tile, Operand<T, at::vec::Vectorized<T>::size()>().start(tile, kPositions)...);
    }(std::make_integer_sequence<int, kArity>());
  };
}

// A vector's worth of the narrowest type.
constexpr int kBlock = 64;

template <typename Result, typename Function, typename... Cursors>
[[gnu::always_inline]] inline void map_elements(const Tile& tile, Cursors... cursors) {
  auto* const result = static_cast<Result*>(tile.result);
  const auto* const upcoming = static_cast<const Result*>(tile.upcoming);
  const int rest = tile.count % kBlock;
  const std::int64_t whole = tile.count - rest;
  // NOLINTBEGIN(bugprone-signed-char-misuse): int8 holds numbers
  for (std::int64_t i = 0; i < whole; i += kBlock, (cursors.advance(), ...)) {
    for (int j = 0; j < kBlock; j += 64 / sizeof(Result)) __builtin_prefetch(upcoming + i + j);
    Result block[kBlock];  // so that the compiler need not ask whether the result is an operand
    for (int j = 0; j < kBlock; ++j) block[j] = Function()(cursors.data[j]...);
    std::memcpy(result + i, block, sizeof block);
  }
  for (int j = 0; j < rest; ++j) result[whole + j] = Function()(cursors.data[j]...);
  // NOLINTEND(bugprone-signed-char-misuse)
}

// For a function of elements, which the compiler vectorizes. It suits operands of different widths.
template <typename Result, typename... Operands, typename Function>
Loop element_loop(Function /*function*/) {
  return [](const Tile& tile) {
    [&]<std::size_t... kPositions>(std::index_sequence<kPositions...>) {
      map_elements<Result, Function>(tile, Operand<Operands, kBlock>().start(tile, kPositions)...);
    }(std::index_sequence_for<Operands...>());
  };
}

}  // namespace torchtrace::kernels::CPU_CAPABILITY
