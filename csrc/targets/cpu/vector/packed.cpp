// A product whose weight has been copied into panels, one after the other.
#include "targets/cpu/parallel.h"
#include "targets/cpu/vector/layers.h"
#include "targets/cpu/vector/panel.h"

namespace torchtrace::kernels::CPU_CAPABILITY {

void pack_weight(const Product& product, float* packed) {
  pack_panels(static_cast<const float*>(product.right.data), product.right, product.depth, product.columns,
              packed);
}

void multiply_packed(const Product& product, const float* packed) {
  constexpr std::int64_t kSliceDepth = 384;      // each is summed from zero, which keeps the error down
  constexpr std::int64_t kBandFloats = 1 << 17;  // of `left`, to stay in the second-level cache
  const std::int64_t slice = divide_up(product.depth, divide_up(product.depth, kSliceDepth));
  const std::int64_t most_rows = std::max<std::int64_t>(96, kBandFloats / product.depth);
  const std::int64_t band = round_up(divide_up(product.rows, divide_up(product.rows, most_rows)), kPanelRows);
  const std::int64_t panels = divide_up(product.columns, kPanelWidth);
  const std::int64_t grain = kWorthAThread / (band * product.depth * kPanelWidth) + 1;
  parallel_for(divide_up(product.rows, band) * panels, grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t cell = begin; cell < end; ++cell) {
      const std::int64_t row = cell / panels * band;
      const std::int64_t column = cell % panels * kPanelWidth;
      for (std::int64_t k = 0; k < product.depth; k += slice) {
        const std::int64_t depth = std::min(slice, product.depth - k);
        const bool has_bias = product.bias != nullptr && k + depth == product.depth;
        multiply({.rows = std::min(band, product.rows - row),
                  .depth = depth,
                  .columns = std::min(kPanelWidth, product.columns - column),
                  .left = static_cast<const float*>(product.left.data) + row * product.left.row_stride + k,
                  .row_stride = product.left.row_stride,
                  .depth_stride = 1,
                  .panel = packed + column * product.depth + k * kPanelWidth,
                  .result = static_cast<float*>(product.result) + row * product.columns + column,
                  .result_stride = product.columns,
                  .adds_to_result = k > 0,
                  .column_bias = has_bias ? static_cast<const float*>(product.bias) + column : nullptr,
                  .is_next_panel_behind = true});
      }
    }
  });
}

}  // namespace torchtrace::kernels::CPU_CAPABILITY
