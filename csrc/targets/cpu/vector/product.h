// One thread's step of a matrix product: a block of the result, small enough to stay in the cache.
#pragma once

#include <cstdint>

#include "targets/cpu/product.h"

namespace torchtrace::kernels {

struct ProductBlock {
  static constexpr std::int64_t kMaxRows = 96;
  static constexpr std::int64_t kMaxColumns = 768;

  std::int64_t first_row, rows;
  std::int64_t first_column, columns;
};

struct ProductWorkspace {
  // Padded, or the rows of a tile would compete for a few sets of the cache.
  static constexpr std::int64_t kStride = ProductBlock::kMaxColumns + 16;
  static constexpr std::int64_t kMaxDepth = 1152;  // for that many rows

  alignas(64) float sums[ProductBlock::kMaxRows * kStride];
  alignas(64) float left[ProductBlock::kMaxRows * kMaxDepth];
};

}  // namespace torchtrace::kernels
