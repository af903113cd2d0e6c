#include "targets/cpu/product.h"

#include <algorithm>
#include <limits>
#include <new>
#include <stdexcept>

#include "targets/cpu/parallel.h"
#include "targets/cpu/processor.h"
#include "targets/cpu/scratch.h"
#include "targets/cpu/vector/layers.h"

namespace torchtrace::kernels {
namespace {

bool can_multiply(const Product& product) {
  return this_processor().layers != nullptr &&
         (product.dtype == c10::kFloat || product.dtype == c10::kBFloat16 || product.dtype == c10::kHalf) &&
         product.left.column_stride == 1 &&
         (product.right.row_stride == 1 || product.right.column_stride == 1);
}

// With few rows a product waits for memory, and the libraries lose time by copying the weight. With many it
// waits for arithmetic, and they lose only where they leave some of the processor unused.
std::int64_t most_rows_to_win(c10::ScalarType dtype, bool is_transposed) {
  constexpr std::int64_t kAny = std::numeric_limits<std::int64_t>::max();
  const Processor& processor = this_processor();
  if (dtype == c10::kFloat) {
    if (!processor.has_slow_blas) return is_transposed ? 16 : 0;
    if (processor.has_avx512) return kAny;  // MKL runs at the speed of AVX2 there
    return is_transposed ? 128 : 16;
  }
  if (!processor.has_bfloat16) return kAny;
  if (!processor.is_amd) return 4;  // AMX
  if (dtype == c10::kHalf) return kAny;
  return processor.has_avx512 ? 16 : 4;
}

// With this many rows, copying the weight in blocks is repaid. Then a library only loses by its overhead, or
// where it leaves some of the processor unused.
bool suits_blocks(const Product& product) {
  const Processor& processor = this_processor();
  const auto has_a_unit_stride = [](const Matrix& matrix) {
    return matrix.row_stride == 1 || matrix.column_stride == 1;
  };
  if (processor.layers == nullptr || product.dtype != c10::kFloat || !has_a_unit_stride(product.left) ||
      !has_a_unit_stride(product.right) || product.depth < 4 || product.columns < 4) {
    return false;
  }
  // The very smallest keep the library's bits.
  if (const std::int64_t work = product.rows * product.depth * product.columns; work <= (1 << 19))
    return work > (1 << 15) && product.rows >= (product.left.column_stride == 1 ? 32 : 4);
  // With AVX-512, the kernel that copies no weight is as fast.
  if (processor.has_avx512 && can_multiply(product)) return false;
  return processor.has_slow_blas && product.rows >= (product.right.row_stride == 1 ? 48 : 24);
}

}  // namespace

bool beats_library(const Product& product) {
  if (suits_blocks(product)) return true;
  if (!can_multiply(product)) return false;
  // So little arithmetic takes less time than reaching the library. Sums shorter than a vector keep its bits.
  if (product.depth * product.columns < (1 << 14))
    return product.dtype == c10::kFloat && product.depth >= 16 &&
           product.rows * product.depth * product.columns <= (1 << 15);
  // Vectors run along the contiguous side of the weight, which has to be long enough to pay for a tile.
  const bool is_transposed = product.right.row_stride == 1;
  if (product.depth < (is_transposed ? 128 : 32) || product.columns < (is_transposed ? 16 : 128))
    return false;
  // A contiguous weight is summed in short slices. With very many, the error would outgrow the library's.
  if (!is_transposed && product.depth > 8192) return false;
  // For one row of float32, BLAS too reads the weight as it is.
  const bool wins_one_row = product.dtype != c10::kFloat || (is_transposed && this_processor().has_slow_blas);
  return product.rows >= (wins_one_row ? 1 : 2) &&
         product.rows <= most_rows_to_win(product.dtype, is_transposed);
}

bool gains_from_packing(const Product& product) {
  // Fewer rows only wait for memory.
  return can_multiply(product) && product.dtype == c10::kFloat && product.rows >= 16 && product.depth >= 32 &&
         product.columns >= 64;
}

std::int64_t packed_size(const Product& product) {
  constexpr std::int64_t kWidestPanel = 64;
  return product.depth * ((product.columns + kWidestPanel - 1) / kWidestPanel * kWidestPanel);
}

void pack_weight(const Product& product, float* packed) {
  this_processor().layers->pack_weight(product, packed);
}

void run_packed(const Product& product, const float* packed) {
  this_processor().layers->multiply_packed(product, packed);
}

void run(const Product& product) {
  if (suits_blocks(product)) return this_processor().layers->multiply_in_blocks(product);
  if (!can_multiply(product)) throw std::logic_error("the product kernel was given what it can't multiply");
  if (product.rows == 0 || product.columns == 0) return;

  // Threads share out cells: a band of rows by a few columns. Each then reads its own part of the weight.
  const std::int64_t cell_width = product.right.row_stride == 1 ? 16 : 64;
  const std::int64_t bands = (product.rows - 1) / ProductBlock::kMaxRows + 1;
  const std::int64_t cells_per_band = (product.columns - 1) / cell_width + 1;
  // Fetching a weight takes as long as using it 8 times.
  const std::int64_t cell_work = (product.rows / bands + 8) * (product.depth + 1) * cell_width;
  const std::int64_t grain = kWorthAThread / cell_work + 1;

  parallel_for(bands * cells_per_band, grain, [&](std::int64_t cell, std::int64_t end) {
    thread_local Scratch scratch;
    auto& workspace = *new (scratch.at_least(sizeof(ProductWorkspace))) ProductWorkspace;
    while (cell < end) {
      const std::int64_t band = cell / cells_per_band;
      const std::int64_t across = cell % cells_per_band;
      const std::int64_t cells =
          std::min({end - cell, cells_per_band - across, ProductBlock::kMaxColumns / cell_width});
      const std::int64_t first_row = product.rows * band / bands;
      const ProductBlock block = {
          .first_row = first_row,
          .rows = product.rows * (band + 1) / bands - first_row,
          .first_column = across * cell_width,
          .columns = std::min(cells * cell_width, product.columns - across * cell_width)};
      this_processor().layers->multiply(product, block, workspace);
      cell += cells;
    }
  });
}

}  // namespace torchtrace::kernels
