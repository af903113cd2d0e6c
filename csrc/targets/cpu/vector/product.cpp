// The weight is read where it lies, along whichever of its sides is contiguous. Only `left` is copied.
#include "targets/cpu/vector/floats.h"
#include "targets/cpu/vector/layers.h"

namespace torchtrace::kernels::CPU_CAPABILITY {
namespace {

constexpr std::int64_t kStride = ProductWorkspace::kStride;

// With a vector for each row and one of weights, a tile's sums fill the 32 or 16 registers.
constexpr int kTileRows = kLanes == 16 ? 6 : 3;
constexpr int kTileWidth = 4;  // in vectors

template <int kRows>
struct Sums {
  std::array<Vector, kRows * kTileWidth> vectors =
      vectors_from<kRows * kTileWidth>([](int) { return Vector(0.0F); });

  template <typename Left, typename Right>
  [[gnu::always_inline]] void add_products(Left left, Right right) {
    const auto lefts = vectors_from<kRows>(left);
#pragma GCC unroll 4
    for (int column = 0; column < kTileWidth; ++column) {
      const Vector weights = right(column);
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        Vector& sum = vectors[row * kTileWidth + column];
        sum = at::vec::fmadd(lefts[row], weights, sum);
      }
    }
  }
};

// Lane i is the total of vectors[i]. Folding them in pairs takes half the shuffles of one at a time.
template <int kCount, int kSpan = kLanes>
[[gnu::always_inline]] inline Vector totals(const Vector* vectors) {
  if constexpr (kCount <= 0) {
    return {0.0F};
  } else if constexpr (kSpan == 1) {
    return *vectors;
  } else {
    constexpr int kHalf = kSpan / 2;
    const auto [even, odd] = at::vec::deinterleave2(
        totals<kCount, kHalf>(vectors), totals<kCount - kHalf, kHalf>(vectors + std::min(kHalf, kCount)));
    return even + odd;
  }
}

// What one tile multiplies, over one slice of the depth.
template <typename T>
struct Operands {
  const float* left;  // packed
  const T* right;
  std::int64_t stride;  // of `right`: the one that is not 1
  std::int64_t depth;
  std::int64_t columns;  // up to the edge of the block
  float* sums;
};

// Prefetches later weights. The tiles that share a strip of columns pass it on, so that memory is kept busy
// at an even pace. All is in bytes, and may point past the weight.
struct Lookahead {
  std::uintptr_t address;
  std::uintptr_t spacing;
  std::uintptr_t pace;

  [[gnu::always_inline]] void step() {
    for (int i = 0; i < kTileWidth; ++i)
      __builtin_prefetch(reinterpret_cast<const void*>(address + i * spacing));
    address += pace;
  }
};

// For a weight whose columns are contiguous: vectors run along the depth, and are totalled at the end.
template <int kRows, typename T>
[[gnu::noinline, gnu::flatten]] void add_dot_products(const Operands<T>& tile, Lookahead& shared) {
  const T* columns[kTileWidth] = {tile.right};  // past the edge, the last one again
  for (int i = 1; i < kTileWidth; ++i) columns[i] = columns[i - 1] + (i < tile.columns ? tile.stride : 0);

  Sums<kRows> sums;
  Lookahead lookahead = shared;
  std::int64_t k = 0;
  const auto left = [&](int row) { return load_floats(tile.left + k * kRows + row * kLanes); };
  for (; k + kLanes <= tile.depth; k += kLanes) {
    lookahead.step();
    sums.add_products(left, [&](int i) { return load_floats(columns[i] + k); });
  }
  if (k < tile.depth)
    sums.add_products(left, [&](int i) { return load_floats(columns[i] + k, tile.depth - k); });
  shared.address = lookahead.address;

  constexpr int kCount = kRows * kTileWidth;
  float dots[2 * kLanes];
  totals<kCount>(sums.vectors.data()).store(dots);
  if constexpr (kCount > kLanes) totals<kCount - kLanes>(&sums.vectors[kLanes]).store(dots + kLanes);
  for (int row = 0; row < kRows; ++row)
    for (int i = 0; i < kTileWidth; ++i) tile.sums[row * kStride + i] += dots[row * kTileWidth + i];
}

// For a weight whose rows are contiguous: vectors run along those, and elements of `left` scale them.
template <int kRows, bool kIsAtEdge, typename T>
[[gnu::noinline, gnu::flatten]] void add_scaled_rows(const Operands<T>& tile) {
  Sums<kRows> sums;
  for (std::int64_t k = 0; k < tile.depth; ++k) {
    const std::int64_t lane = k & (kLanes - 1);
    const float* const left = tile.left + (k - lane) * kRows + lane;
    const auto right = [&](int i) {
      const T* const weights = tile.right + k * tile.stride + i * kLanes;
      if (kIsAtEdge) return load_floats(weights, tile.columns - i * kLanes);
      __builtin_prefetch(weights + kTileWidth * kLanes);
      return load_floats(weights);
    };
    sums.add_products([&](int row) { return Vector(left[row * kLanes]); }, right);
  }

  float* const corner = tile.sums;  // or each store would have it read again
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kTileWidth; ++i) {
    float* const sum = corner + i / kTileWidth * kStride + i % kTileWidth * kLanes;
    (load_floats(sum) + sums.vectors[i]).store(sum);
  }
}

// Calls body<kRows>(tile) for each tile down a strip of columns.
template <int kRows = kTileRows, typename T, typename Body>
void for_each_tile(std::int64_t rows, Operands<T> tile, Body body) {
  for (; rows >= kRows; rows -= kRows) {
    body.template operator()<kRows>(tile);
    tile.left += kRows * round_up(tile.depth, kLanes);
    tile.sums += kRows * kStride;
  }
  if constexpr (kRows > 1) {
    if (rows > 0) for_each_tile<kRows - 1>(rows, tile, body);
  }
}

template <typename T>
void add_by_columns(std::int64_t rows, Operands<T> strip) {
  constexpr int kColumnsAhead = 8;
  const std::uintptr_t stride = strip.stride * sizeof(T);
  const std::uintptr_t share = divide_up(kLanes * sizeof(T), divide_up(rows, kTileRows));
  // Memory is faster when read in order, as it can be if each column ends where the next starts.
  const bool is_dense = strip.stride == strip.depth;
  for (; strip.columns > 0; strip.columns -= kTileWidth) {
    Lookahead lookahead = {.address = reinterpret_cast<std::uintptr_t>(strip.right) + kColumnsAhead * stride,
                           .spacing = is_dense ? share : stride,
                           .pace = is_dense ? share * kTileWidth : share};
    for_each_tile(rows, strip,
                  [&]<int kRows>(const Operands<T>& tile) { add_dot_products<kRows>(tile, lookahead); });
    strip.right += kTileWidth * strip.stride;
    strip.sums += kTileWidth;
  }
}

template <typename T>
void add_by_rows(std::int64_t rows, Operands<T> strip) {
  constexpr std::int64_t kWidth = kTileWidth * kLanes;
  for (; strip.columns > 0; strip.columns -= kWidth, strip.right += kWidth, strip.sums += kWidth) {
    for_each_tile(rows, strip, []<int kRows>(const Operands<T>& tile) {
      tile.columns < kWidth ? add_scaled_rows<kRows, true>(tile) : add_scaled_rows<kRows, false>(tile);
    });
  }
}

// As float32, in the order in which tiles read it: a vector of each of a tile's rows, then the next of each.
template <typename T>
void pack(const T* left, std::int64_t stride, std::int64_t rows, std::int64_t depth, float* packed) {
  for (std::int64_t first = 0; first < rows; first += kTileRows) {
    const std::int64_t end = std::min(rows, first + kTileRows);
    for (std::int64_t k = 0; k < depth; k += kLanes) {
      for (std::int64_t row = first; row < end; ++row, packed += kLanes)
        load_floats(left + row * stride + k, depth - k).store(packed);
    }
  }
}

// The depth is cut into even slices, so that what is reused stays in the first-level cache: all of a short
// `left`, or else a strip of weights. Each is summed from zero, which keeps the error of a long depth down.
// As this decides the rounding, it doesn't look at the block, whose size depends on the number of threads.
std::int64_t slice_depth(const Product& product) {
  constexpr std::int64_t kForManyRows = 768;
  static_assert(kForManyRows * 3 / 2 <= ProductWorkspace::kMaxDepth);  // a slice may be that much longer
  std::int64_t wanted = product.rows <= 2 ? 2048 : product.rows <= 32 ? 384 : kForManyRows;
  if (product.right.row_stride != 1) wanted = 64;
  const std::int64_t slices = std::max<std::int64_t>(1, divide_up(product.depth - wanted / 2, wanted));
  return round_up(divide_up(product.depth, slices), kLanes);
}

template <typename T>
void multiply_in(const Product& product, const ProductBlock& block, ProductWorkspace& workspace) {
  for (std::int64_t row = 0; row < block.rows; ++row)
    std::fill_n(workspace.sums + row * kStride, round_up(block.columns, kTileWidth * kLanes), 0.0F);

  const auto element = [](const Matrix& matrix, std::int64_t row, std::int64_t column) {
    return static_cast<const T*>(matrix.data) + row * matrix.row_stride + column * matrix.column_stride;
  };
  const bool is_by_columns = product.right.row_stride == 1;
  const std::int64_t slice = slice_depth(product);
  for (std::int64_t k = 0; k < product.depth; k += slice) {
    const Operands<T> strip = {
        .left = workspace.left,
        .right = element(product.right, k, block.first_column),
        .stride = is_by_columns ? product.right.column_stride : product.right.row_stride,
        .depth = std::min(slice, product.depth - k),
        .columns = block.columns,
        .sums = workspace.sums};
    pack(element(product.left, block.first_row, k), product.left.row_stride, block.rows, strip.depth,
         workspace.left);
    is_by_columns ? add_by_columns(block.rows, strip) : add_by_rows(block.rows, strip);
  }

  const T* const bias = static_cast<const T*>(product.bias);
  T* result = static_cast<T*>(product.result) + block.first_row * product.columns;
  for (std::int64_t row = 0; row < block.rows; ++row, result += product.columns) {
    for (std::int64_t i = 0; i < block.columns; i += kLanes) {
      const std::int64_t column = block.first_column + i;
      Vector sum = load_floats(workspace.sums + row * kStride + i);
      if (bias != nullptr) sum = sum + load_floats(bias + column, block.columns - i);
      store_rounded(sum, result + column, block.columns - i);
    }
  }
}

}  // namespace

void multiply(const Product& product, const ProductBlock& block, ProductWorkspace& workspace) {
  switch (product.dtype) {
    case c10::kBFloat16: return multiply_in<c10::BFloat16>(product, block, workspace);
    case c10::kHalf: return multiply_in<c10::Half>(product, block, workspace);
    default: return multiply_in<float>(product, block, workspace);
  }
}

}  // namespace torchtrace::kernels::CPU_CAPABILITY
