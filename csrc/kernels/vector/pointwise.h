// Turns a function of vectors, or of single elements, into a loop over a tile.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <cstring>
#include <utility>

#include "kernels/loops.h"

// Each instruction set has its own namespace, or the linker could give one set's code to another.
namespace torchtrace::kernels::CPU_CAPABILITY {

// Reads an operand `kWidth` elements at a time. A uniform one is a block that is read again and again.
template <typename T, int kWidth>
class Reader {
 public:
  [[gnu::always_inline]] Reader(const Tile& tile, int position)
      : next_(static_cast<const T*>(tile.operands[position])) {
    if (!tile.is_uniform[position]) return;
    const T value = *next_;
    for (T& element : block_) element = value;
    next_ = block_;
    step_ = 0;
  }
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  [[gnu::always_inline]] const T* at(std::int64_t block) const { return next_ + block * step_; }

 private:
  alignas(64) T block_[kWidth];
  const T* next_;
  std::int64_t step_ = kWidth;
};

template <typename T, typename Function, typename... Readers>
[[gnu::always_inline]] inline void map_vectors(const Tile& tile, const Readers&... readers) {
  using Vector = at::vec::Vectorized<T>;
  T* const result = static_cast<T*>(tile.result);
  const std::int64_t whole = tile.count / Vector::size();
  const int rest = tile.count % Vector::size();
#pragma GCC unroll 2
  for (std::int64_t i = 0; i < whole; ++i)
    Function()(Vector::loadu(readers.at(i))...).store(result + i * Vector::size());
  if (rest > 0)
    Function()(Vector::loadu(readers.at(whole), rest)...).store(result + whole * Vector::size(), rest);
}

// For a function of at::vec::Vectorized<T>.
template <typename T, int kArity, typename Function>
Loop vector_loop(Function /*function*/) {
  return [](const Tile& tile) {
    using Operand = Reader<T, at::vec::Vectorized<T>::size()>;
    if constexpr (kArity == 1) map_vectors<T, Function>(tile, Operand(tile, 0));
    if constexpr (kArity == 2) map_vectors<T, Function>(tile, Operand(tile, 0), Operand(tile, 1));
    if constexpr (kArity == 3)
      map_vectors<T, Function>(tile, Operand(tile, 0), Operand(tile, 1), Operand(tile, 2));
  };
}

// A vector's worth of the narrowest type.
constexpr int kBlock = 64;

template <typename Result, typename Function, typename... Readers>
[[gnu::always_inline]] inline void map_elements(const Tile& tile, const Readers&... readers) {
  auto* const result = static_cast<Result*>(tile.result);
  const std::int64_t whole = tile.count / kBlock;
  const int rest = tile.count % kBlock;
  for (std::int64_t i = 0; i < whole; ++i) {
    Result block[kBlock];  // so that the compiler need not ask whether the result is an operand
    for (int j = 0; j < kBlock; ++j) block[j] = Function()(readers.at(i)[j]...);
    std::memcpy(result + i * kBlock, block, sizeof block);
  }
  for (int j = 0; j < rest; ++j) result[whole * kBlock + j] = Function()(readers.at(whole)[j]...);
}

// For a function of elements, which the compiler vectorizes. It suits operands of different widths.
template <typename Result, typename... Operands, typename Function>
Loop element_loop(Function /*function*/) {
  return [](const Tile& tile) {
    [&]<std::size_t... kPositions>(std::index_sequence<kPositions...>) {
      map_elements<Result, Function>(tile, Reader<Operands, kBlock>(tile, kPositions)...);
    }(std::index_sequence_for<Operands...>());
  };
}

}  // namespace torchtrace::kernels::CPU_CAPABILITY
