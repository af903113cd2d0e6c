// Precompiled loops over one tile of elements, each for one primitive operation and type.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace torchtrace::kernels {

// Arithmetic is done in the first four. The others are only moved, and converted to and from their wide type.
enum class Type : std::uint8_t {
  Bool,
  Int64,
  Float32,
  Float64,
  UInt8,
  Int8,
  Int16,
  Int32,
  Float16,
  BFloat16
};

constexpr std::int64_t size_of(Type type) {
  constexpr std::int64_t kSizes[] = {1, 8, 4, 8, 1, 1, 2, 4, 2, 2};
  return kSizes[static_cast<int>(type)];
}

// clang-format off
enum class Op : std::uint8_t {
  // The result has the type of the operands.
  Copy, Neg, Abs, Sqrt, Exp, Exp2, Expm1, Log, Log2, Log10, Log1p, Sin, Cos, Tan, Tanh, Atan, Erf, Sigmoid, Silu,
  Gelu, GeluTanh,
  GeluOverflowing,  // as some of oneDNN's kernels: it overflows early, and makes NaN of infinity
  Floor, Ceil, Round, Trunc,
  Add, Sub, Mul, Div, Pow, Atan2, Maximum, Minimum, And, Or, Xor,
  AtLeast, AtMost,  // Maximum and Minimum for a bound that is not NaN; they keep the sign of a zero
  MultiplyAdd,
  Where,            // the first operand is Bool
  // The result is Bool.
  Equal, NotEqual, Less, LessEqual,
  // In the order of Type.
  ToBool, ToInt64, ToFloat32, ToFloat64, ToUInt8, ToInt8, ToInt16, ToInt32, ToFloat16, ToBFloat16,
  // One result for each row.
  Sum, Max, Min,
  RunningSum,          // in the order of PyTorch's softmax, for rows that are not long
  Moments,             // of Float32 rows that are not long: the mean and the variance, side by side in an Int64
  MomentsOfBFloat16,   // the same of rows that were of that type
  MeanOf, VarianceOf,  // pointwise, from such an Int64
  // Between a dense tile and strided memory.
  Gather, Scatter,
  Iota,  // the offsets that a Gather would read, as Int64
  Take,  // rows of the first operand, which start at the offsets in the second
};
// clang-format on

constexpr bool gives_moments(Op op) { return op == Op::Moments || op == Op::MomentsOfBFloat16; }

// One dimension of strided memory, in elements.
template <typename Number>
struct BasicRun {
  Number size;
  Number stride;
  bool operator==(const BasicRun&) const = default;
};
using Run = BasicRun<std::int64_t>;

// Longer rows are reduced in pieces, so the reduction ends its kernel.
constexpr std::int64_t kLongestWholeRow = 8192;

// What a reduction remembers between the tiles of one long row. It starts as zeros.
using Carry = std::array<std::byte, 576>;

// Each tile of a long row but the last has a multiple of this many elements.
constexpr std::int64_t kCarryStep = 32;

struct Tile {
  // May be an operand of the same width. With a carry, it is null until the row's last tile.
  void* result;
  std::array<const void*, 3> operands;
  std::array<bool, 3> is_uniform;  // one element stands for all; only for pointwise operations
  std::int64_t count;
  const void* upcoming;  // pointwise operations prefetch as much memory from here as they write

  // Reductions: the tile is whole rows, or with a carry a part of one. Take has rows too.
  std::int64_t row_length;
  Carry* carry;

  // Gather and Scatter: the strided side, innermost run first, and the index there of the first element.
  const Run* runs;
  int run_count;
  std::int64_t first;
  std::int64_t offset;  // what Iota counts from; for Take, the last at which a row can start
};

using Loop = void (*)(const Tile&);

// For the vector instructions that PyTorch has chosen for this CPU. Null if the operands can't have that
// type.
Loop find_loop(Op op, Type operands);

// second(first(x, y), z), or second(z, first(x, y)).
struct Pair {
  Op first;
  Op second;
  bool is_on_right;
  Type type;
};
// A loop over x, y and z that gives the bits of the two loops. Null if there is none.
Loop find_loop(const Pair& pair);

// What find_loop chooses from: vector/loops.cpp and vector/pairs.cpp, compiled once for each.
Loop find_portable_loop(Op op, Type operands);
Loop find_avx2_loop(Op op, Type operands);
Loop find_avx512_loop(Op op, Type operands);
Loop find_portable_pair(const Pair& pair);
Loop find_avx2_pair(const Pair& pair);
Loop find_avx512_pair(const Pair& pair);

}  // namespace torchtrace::kernels
