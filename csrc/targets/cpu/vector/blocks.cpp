// A product of float32 matrices that lie either way round, as those of a backward pass do. A block of `right`
// is copied into panels that stay in the second-level cache, and a few rows of `left` at a time pass over it.
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <cstring>

#include "targets/cpu/parallel.h"
#include "targets/cpu/scratch.h"
#include "targets/cpu/vector/layers.h"
#include "targets/cpu/vector/panel.h"

namespace torchtrace::kernels::CPU_CAPABILITY {
namespace {

constexpr std::int64_t kSliceDepth = 256;  // each is summed from zero, which keeps the error down
constexpr std::int64_t kBlockFloats = 1 << 15;
constexpr std::int64_t kBandRows = 256 * kPanelRows;
constexpr std::int64_t kBandFloats = kBandRows * (kSliceDepth + kLanes);

constexpr std::int64_t kLongStride = 64;

struct Span {
  std::int64_t first, count;
  std::int64_t end() const { return first + count; }
};

// The length of even parts that are at most about that long, and whole numbers of units.
std::int64_t part_of(std::int64_t length, std::int64_t most, std::int64_t unit) {
  return round_up(divide_up(length, divide_up(length, most)), unit);
}

const float* element(const Matrix& matrix, std::int64_t row, std::int64_t column) {
  return static_cast<const float*>(matrix.data) + row * matrix.row_stride + column * matrix.column_stride;
}

// One thread's part of the result.
class BlockProduct {
 public:
  BlockProduct(const Product& product, Span rows, Span columns)
      : product_(product),
        rows_(rows),
        columns_(columns),
        slice_(part_of(product.depth, kSliceDepth, kLanes)),
        width_(part_of(columns.count, kBlockFloats / slice_ / kPanelWidth * kPanelWidth, kPanelWidth)),
        packs_left_(product.left.row_stride == 1 && product.left.column_stride > kLongStride) {
    thread_local Scratch scratch;
    block_ = reinterpret_cast<float*>(
        scratch.at_least((kBlockFloats + (packs_left_ ? kBandFloats : 0)) * sizeof(float)));
    band_ = block_ + kBlockFloats;
  }

  void run() {
    const std::int64_t band = part_of(rows_.count, kBandRows, kPanelRows);
    for (std::int64_t row = rows_.first; row < rows_.end(); row += band) {
      const Span rows = {row, std::min(band, rows_.end() - row)};
      for (std::int64_t k = 0; k < product_.depth; k += slice_) {
        const Span depth = {k, std::min(slice_, product_.depth - k)};
        if (packs_left_) pack_left(rows, depth);
        for (std::int64_t column = columns_.first; column < columns_.end(); column += width_) {
          const Span columns = {column, std::min(width_, columns_.end() - column)};
          pack_panels(element(product_.right, k, column), product_.right, depth.count, columns.count, block_);
          multiply_block(rows, depth, columns);
        }
      }
    }
  }

 private:
  // Its rows are then next to each other, and each step in depth would touch another page.
  void pack_left(Span rows, Span depth) const {
    constexpr std::int64_t kLinesAtOnce = 8;
    const std::int64_t stride = product_.left.column_stride;
    const float* const corner = element(product_.left, rows.first, depth.first);
    const std::int64_t whole = rows.count / kPanelRows * kPanelRows;
    for (std::int64_t top = 0; top < depth.count; top += kLinesAtOnce) {
      const std::int64_t bottom = std::min(depth.count, top + kLinesAtOnce);
      for (std::int64_t row = 0; row < whole; row += kPanelRows) {
        float* const tile = band_ + row * depth.count;
        for (std::int64_t k = top; k < bottom; ++k)
          std::memcpy(tile + k * kPanelRows, corner + k * stride + row, kPanelRows * sizeof(float));
      }
    }
    for (std::int64_t k = 0; k < depth.count && whole < rows.count; ++k)
      std::copy_n(corner + k * stride + whole, rows.count - whole,
                  band_ + whole * depth.count + k * kPanelRows);
  }

  // The lines of `right` that the block after this one is copied from.
  struct Lines {
    const float* first;
    std::int64_t count, length, stride;
  };
  Lines lines_after(Span depth, Span columns) const {
    const bool is_last = columns.end() == columns_.end();
    const std::int64_t k = is_last ? depth.end() : depth.first;
    const std::int64_t column = is_last ? columns_.first : columns.end();
    const std::int64_t height = std::min(slice_, product_.depth - k);
    const std::int64_t width = height > 0 ? std::min(width_, columns_.end() - column) : 0;
    const Matrix& right = product_.right;
    const float* const corner = height > 0 ? element(right, k, column) : nullptr;
    return right.column_stride == 1 ? Lines{corner, height, width, right.row_stride}
                                    : Lines{corner, width, height, right.column_stride};
  }

  void multiply_block(Span rows, Span depth, Span columns) const {
    const Product& product = product_;
    const bool has_bias = product.bias != nullptr && depth.end() == product.depth;
    const Lines next = lines_after(depth, columns);
    const std::int64_t tiles = divide_up(rows.count, kPanelRows) * divide_up(columns.count, kPanelWidth);
    const std::int64_t lines_per_tile = next.count > tiles ? (next.count > 2 * tiles ? 4 : 2) : 1;
    PanelProduct tile = {.depth = depth.count,
                         .row_stride = packs_left_ ? 1 : product.left.row_stride,
                         .depth_stride = packs_left_ ? kPanelRows : product.left.column_stride,
                         .result_stride = product.columns,
                         .adds_to_result = depth.first > 0};
    std::int64_t line = 0;
    for (std::int64_t row = 0; row < rows.count; row += kPanelRows) {
      tile.rows = std::min<std::int64_t>(kPanelRows, rows.count - row);
      tile.left =
          packs_left_ ? band_ + row * depth.count : element(product.left, rows.first + row, depth.first);
      for (std::int64_t column = 0; column < columns.count; column += kPanelWidth, line += lines_per_tile) {
        for (std::int64_t i = line; i < std::min(next.count, line + lines_per_tile); ++i) {
          for (std::int64_t at = 0; at < next.length; at += 16)
            __builtin_prefetch(next.first + i * next.stride + at, 0, 2);
        }
        tile.columns = std::min(kPanelWidth, columns.count - column);
        tile.panel = block_ + column * depth.count;
        tile.result = static_cast<float*>(product.result) + (rows.first + row) * product.columns +
                      columns.first + column;
        if (has_bias) tile.column_bias = static_cast<const float*>(product.bias) + columns.first + column;
        multiply_cached(tile);
      }
    }
  }

  const Product& product_;
  Span rows_;
  Span columns_;
  std::int64_t slice_;
  std::int64_t width_;  // of a block
  bool packs_left_;
  float* block_;
  float* band_;
};

}  // namespace

void multiply_in_blocks(const Product& product) {
  // Each thread copies all of `right` that it needs, so they share out columns unless there are few.
  const bool shares_columns = product.columns >= std::min(product.rows, 4 * kPanelWidth * thread_count());
  const std::int64_t unit = shares_columns ? kPanelWidth : kPanelRows;
  const std::int64_t length = shares_columns ? product.columns : product.rows;
  const std::int64_t work = unit * product.depth * (shares_columns ? product.rows : product.columns);
  parallel_for(divide_up(length, unit), kWorthAThread / work + 1, [&](std::int64_t begin, std::int64_t end) {
    const Span part = {begin * unit, std::min(end * unit, length) - begin * unit};
    BlockProduct(product, shares_columns ? Span{0, product.rows} : part,
                 shares_columns ? part : Span{0, product.columns})
        .run();
  });
}

}  // namespace torchtrace::kernels::CPU_CAPABILITY
