#include "targets/cpu/vector/panel.h"

#include "targets/cpu/vector/layers.h"

namespace torchtrace::kernels::CPU_CAPABILITY {
namespace {

template <int kRows, int kVectors, bool kIsCached>
[[gnu::noinline, gnu::flatten]] void multiply_tile(const PanelProduct& product, std::int64_t first_row) {
  auto sums = vectors_from<kRows * kVectors>([](int) { return Vector(0.0F); });
  const std::int64_t row_stride = product.row_stride;
  const std::int64_t depth_stride = product.depth_stride;
  const float* left = product.left + first_row * row_stride;
  const float* panel = product.panel;
  // Each step fetches a little of what comes from memory next: the tiles share out a panel, or it is the next
  // rows.
  const bool is_panel = product.is_next_panel_behind;
  const std::int64_t jump = is_panel ? 0 : row_stride * sizeof(float);
  const std::int64_t pace = (is_panel ? kPanelWidth : 1) * sizeof(float);
  auto ahead = is_panel ? reinterpret_cast<std::uintptr_t>(panel) + product.depth * pace +
                              first_row / kPanelRows % kPanelVectors * sizeof(Vector)
                        : reinterpret_cast<std::uintptr_t>(left) + kRows * jump;
  for (int i = 0; i < kRows * kVectors / 2 && kIsCached; ++i)
    __builtin_prefetch(
        product.result + (first_row + i % kRows) * product.result_stride + i / kRows * 2 * kLanes + kLanes,
        1);
#pragma GCC unroll 2
  for (std::int64_t k = 0; k < product.depth;
       ++k, left += depth_stride, panel += kPanelWidth, ahead += pace) {
    if (!kIsCached) __builtin_prefetch(reinterpret_cast<const void*>(ahead + (k & 7) * jump), 0, 2);
    const auto right = vectors_from<kVectors>([&](int i) { return Vector::loadu(panel + i * kLanes); });
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Vector element(left[row * row_stride]);
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i)
        sums[row * kVectors + i] = at::vec::fmadd(element, right[i], sums[row * kVectors + i]);
    }
  }

  const std::int64_t last_count = product.columns - (kVectors - 1) * kLanes;
  const std::int64_t result_stride = product.result_stride;
  float* const corner = product.result + first_row * result_stride;
  const bool adds = product.adds_to_result;
  const float* const row_bias = product.row_bias;
  const float* const column_bias = product.column_bias;
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    float* const place = corner + i / kVectors * result_stride + i % kVectors * kLanes;
    const std::int64_t count = i % kVectors == kVectors - 1 ? last_count : kLanes;
    Vector sum = sums[i];
    if (adds) sum = sum + load_floats(place, count);
    if (row_bias != nullptr) sum = sum + Vector(row_bias[first_row + i / kVectors]);
    if (column_bias != nullptr) sum = sum + load_floats(column_bias + i % kVectors * kLanes, count);
    store_rounded(sum, place, count);
  }
}

template <bool kIsCached, int kVectors, int kRows = kPanelRows>
void multiply_rows(const PanelProduct& product, std::int64_t row) {
  for (; row + kRows <= product.rows; row += kRows) multiply_tile<kRows, kVectors, kIsCached>(product, row);
  if constexpr (kRows > 1)
    multiply_rows<kIsCached, kVectors, kRows == kPanelRows ? 4 : kRows / 2>(product, row);
}

template <bool kIsCached, int kVectors = kPanelVectors>
void multiply_columns(const PanelProduct& product) {
  if constexpr (kVectors > 1) {
    if (product.columns <= (kVectors - 1) * kLanes) return multiply_columns<kIsCached, kVectors - 1>(product);
  }
  multiply_rows<kIsCached, kVectors>(product, 0);
}

}  // namespace

void multiply(const PanelProduct& product) { multiply_columns<false>(product); }
void multiply_cached(const PanelProduct& product) { multiply_columns<true>(product); }

void transpose(const float* from, std::int64_t from_stride, float* to, std::int64_t to_stride,
               std::int64_t rows, std::int64_t columns) {
#ifdef CPU_CAPABILITY_AVX2
  // There ATen moves one element at a time, unless it is told that the block is 8 by 8.
  const std::int64_t whole_rows = rows / kLanes * kLanes;
  const std::int64_t whole_columns = columns / kLanes * kLanes;
  for (std::int64_t column = 0; column < whole_columns; column += kLanes) {
    for (std::int64_t row = 0; row < whole_rows; row += kLanes) {
      at::vec::transpose_mxn<float, kLanes, kLanes>(from + row * from_stride + column, from_stride,
                                                    to + column * to_stride + row, to_stride);
    }
  }
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column)
      to[column * to_stride + row] = from[row * from_stride + column];
  }
#else
  at::vec::transpose_mxn<float>(from, from_stride, to, to_stride, static_cast<int>(rows),
                                static_cast<int>(columns));
#endif
}

void pack_panels(const float* corner, const Matrix& layout, std::int64_t depth, std::int64_t columns,
                 float* panels) {
  const std::int64_t whole = columns / kPanelWidth * kPanelWidth;
  if (whole < columns) std::fill_n(panels + whole * depth, depth * kPanelWidth, 0.0F);
  if (layout.column_stride != 1) {
    for (std::int64_t first = 0; first < columns; first += kPanelWidth) {
      transpose(corner + first * layout.column_stride, layout.column_stride, panels + first * depth,
                kPanelWidth, std::min(kPanelWidth, columns - first), depth);
    }
    return;
  }
  // A few rows at a time, since the panels' starts compete for one set of the cache.
  constexpr std::int64_t kRowsAtOnce = 4;
  for (std::int64_t top = 0; top < depth; top += kRowsAtOnce) {
    const std::int64_t bottom = std::min(depth, top + kRowsAtOnce);
    for (std::int64_t first = 0; first < whole; first += kPanelWidth) {
      for (std::int64_t k = top; k < bottom; ++k) {
        for (std::int64_t i = 0; i < kPanelWidth; i += kLanes)
          Vector::loadu(corner + k * layout.row_stride + first + i)
              .store(panels + first * depth + k * kPanelWidth + i);
      }
    }
  }
  for (std::int64_t k = 0; k < depth && whole < columns; ++k)
    std::copy_n(corner + k * layout.row_stride + whole, columns - whole,
                panels + whole * depth + k * kPanelWidth);
}

const VectorLayers kLayers = {multiply, pack_weight, multiply_packed, multiply_in_blocks,
                              convolve, pool,        attend,          differentiate_attention};

}  // namespace torchtrace::kernels::CPU_CAPABILITY
