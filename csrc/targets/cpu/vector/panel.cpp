#include "targets/cpu/vector/panel.h"

#include "targets/cpu/vector/layers.h"

namespace torchtrace::kernels::CPU_CAPABILITY {
namespace {

template <int kRows, int kVectors>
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
  for (std::int64_t k = 0; k < product.depth;
       ++k, left += depth_stride, panel += kPanelWidth, ahead += pace) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + (k & 7) * jump), 0, 2);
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

template <int kVectors, int kRows = kPanelRows>
void multiply_rows(const PanelProduct& product, std::int64_t row) {
  for (; row + kRows <= product.rows; row += kRows) multiply_tile<kRows, kVectors>(product, row);
  if constexpr (kRows > 1) multiply_rows<kVectors, kRows == kPanelRows ? 4 : kRows / 2>(product, row);
}

template <int kVectors = kPanelVectors>
void multiply_columns(const PanelProduct& product) {
  if constexpr (kVectors > 1) {
    if (product.columns <= (kVectors - 1) * kLanes) return multiply_columns<kVectors - 1>(product);
  }
  multiply_rows<kVectors>(product, 0);
}

}  // namespace

void multiply(const PanelProduct& product) { multiply_columns(product); }

const VectorLayers kLayers = {multiply, pack_weight, multiply_packed, convolve, pool, attend};

}  // namespace torchtrace::kernels::CPU_CAPABILITY
