#include "targets/cuda/layers.h"

#include <algorithm>
#include <limits>

#include "device_sources.h"

namespace torchtrace::cuda {
namespace {

std::string with_tensor_cores(c10::ScalarType dtype) {
  return (dtype == c10::kHalf ? "using Element = Float16;\n#define PTX_ELEMENT \"f16\"\n"
                              : "using Element = BFloat16;\n#define PTX_ELEMENT \"bf16\"\n") +
         std::string(kTensorCoresSource);
}

// Rows are loaded eight elements at a time.
bool is_aligned(const void* data, std::int64_t strides) {
  return reinterpret_cast<std::uintptr_t>(data) % 16 == 0 && strides % 8 == 0;
}

bool is_aligned(const Heads& heads) {
  return is_aligned(heads.data, heads.batch_stride | heads.head_stride | heads.row_stride);
}

std::int64_t tiles_in(std::int64_t count, std::int64_t size) { return (count + size - 1) / size; }

}  // namespace

Code product_code(c10::ScalarType dtype) { return {"product", with_tensor_cores(dtype) + kProductSource}; }

bool beats_cublas(const kernels::Product& product) {
  const auto& [dtype, rows, depth, columns, left, right, bias, result] = product;
  if (left.column_stride != 1 || right.row_stride != 1 || depth == 0 ||
      std::max({rows, depth, columns}) > std::numeric_limits<int>::max() / 2 ||
      !is_aligned(left.data, depth | left.row_stride) || !is_aligned(right.data, right.column_stride))
    return false;
  // Each block reads its weights and its rows anew, which only the cache makes cheap. On a huge weight, the
  // time that cuBLAS takes to start no longer counts.
  const double weights = static_cast<double>(depth) * static_cast<double>(columns);
  const std::int64_t readings = tiles_in(rows, 16) + rows / 8;
  return rows <= 16 ? weights <= 64e6 : weights * static_cast<double>(readings) <= 24e6;
}

void launch(const Program& program, const kernels::Product& product, Handle stream) {
  struct {  // as in device/product.cuh
    const void *left, *weight, *bias, *result;
    std::int64_t left_stride, weight_stride;
    int rows, depth, columns;
  } passed{product.left.data,
           product.right.data,
           product.bias,
           product.result,
           product.left.row_stride,
           product.right.column_stride,
           static_cast<int>(product.rows),
           static_cast<int>(product.depth),
           static_cast<int>(product.columns)};
  void* arguments[] = {&passed};
  const int warps = product.depth > 2048 && is_preview_on() ? 16 : 8;
  program.launch(tiles_in(product.rows, 16) * tiles_in(product.columns, 8), 32 * warps, arguments, stream);
}

Code attention_code(c10::ScalarType dtype, c10::ScalarType mask_dtype, std::int64_t width) {
  const std::string mask = mask_dtype == c10::kBool ? "Bool" : "Element";
  return {"attention", with_tensor_cores(dtype) + "using Mask = " + mask +
                           ";\nconstexpr int kWidth = " + std::to_string(width) + ";\n" + kAttentionSource};
}

bool beats_library(const Attention& attention) {
  if (!is_aligned(attention.query) || !is_aligned(attention.key) || !is_aligned(attention.value))
    return false;
  if (attention.is_unfused_in_library) return true;
  const double multiplications = 16.0 * static_cast<double>(tiles_in(attention.queries, 16)) *
                                 attention.keys * attention.width * attention.heads * attention.batches;
  // cuDNN's kernels are faster, but take tens of milliseconds to prepare for a new size, and a mask slows
  // them. Flash attention needs no preparation.
  if (attention.has_changing_sizes && !attention.is_flash_in_library)
    return attention.keys <= 16384 && multiplications <= 4e9;
  return attention.keys <= 512 && multiplications <= (attention.mask.data != nullptr ? 1e9 : 1e8);
}

void launch(const Program& program, Attention attention, Handle stream) {
  constexpr std::int64_t kEnoughWarps = 1024;
  const std::int64_t heads = std::int64_t{attention.batches} * attention.heads;
  attention.shares_keys = attention.queries <= 16 || heads * tiles_in(attention.queries, 16) < kEnoughWarps;
  void* arguments[] = {&attention};
  program.launch(heads * tiles_in(attention.queries, attention.shares_keys ? 16 : 64), 128, arguments,
                 stream);
}

}  // namespace torchtrace::cuda
