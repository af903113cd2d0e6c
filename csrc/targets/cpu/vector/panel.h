// The inner loop of convolution, attention and packed products. One operand is read where it lies, an element
// at a time; the other is a panel, a few vectors wide, that the caller has gathered.
#pragma once

#include "targets/cpu/product.h"
#include "targets/cpu/vector/floats.h"

namespace torchtrace::kernels::CPU_CAPABILITY {

// With a row of the panel and one element, a tile's sums fill the 32 or 16 registers.
inline constexpr int kPanelRows = 6;
inline constexpr int kPanelVectors = kLanes == 16 ? 4 : 2;
inline constexpr std::int64_t kPanelWidth = kPanelVectors * kLanes;

// result[rows, columns] = left[rows, depth] @ panel[depth, columns]
struct PanelProduct {
  std::int64_t rows, depth, columns;
  const float* left;
  std::int64_t row_stride, depth_stride;  // of `left`
  const float* panel;                     // its rows are kPanelWidth apart
  float* result;
  std::int64_t result_stride;
  bool adds_to_result = false;
  const float* row_bias = nullptr;
  const float* column_bias = nullptr;
  bool is_next_panel_behind = false;  // then that comes from memory, and otherwise `left` may
};

void multiply(const PanelProduct& product);
// For a caller that has seen to it that both operands are in the cache.
void multiply_cached(const PanelProduct& product);

// to[column, row] = from[row, column]
void transpose(const float* from, std::int64_t from_stride, float* to, std::int64_t to_stride,
               std::int64_t rows, std::int64_t columns);

// Copies depth by columns elements from `corner` on, with the strides of `layout`, into panels one after the
// other.
void pack_panels(const float* corner, const Matrix& layout, std::int64_t depth, std::int64_t columns,
                 float* panels);

// Part of a length that is cut into panels of whole vectors, as evenly as it can be.
struct PanelSpan {
  std::int64_t first, count;

  static std::int64_t count_in(std::int64_t length) { return divide_up(length, kPanelWidth); }
  static PanelSpan of(std::int64_t length, std::int64_t index) {
    const auto start = [&](std::int64_t at) {
      return divide_up(length, kLanes) * at / count_in(length) * kLanes;
    };
    return {start(index), std::min(length, start(index + 1)) - start(index)};
  }
  std::int64_t vectors() const { return divide_up(count, kLanes); }
};

}  // namespace torchtrace::kernels::CPU_CAPABILITY
