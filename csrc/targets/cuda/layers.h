// Kernels of our own for the library calls that take longer to start than to run.
#pragma once

#include <c10/core/ScalarType.h>

#include "targets/cpu/product.h"
#include "targets/cuda/program.h"

namespace torchtrace::cuda {

// Both need tensor cores of this architecture or a later one, and a half type.
inline constexpr int kFirstWithLayers = 80;

Code product_code(c10::ScalarType dtype);
// Whether its kernel can do this, and should be faster than cuBLAS. The result need not be placed yet.
bool beats_cublas(const kernels::Product& product);
void launch(const Program& program, const kernels::Product& product, Handle stream);

// These two are laid out as in device/attention.cuh. Strides are in elements.
struct Heads {
  const void* data;
  std::int64_t batch_stride, head_stride, row_stride;
};
struct Attention {
  Heads query, key, value, mask, result;
  std::int64_t mask_column_stride;
  int heads, heads_per_key, queries, keys;
  float scale, masked_score;
  bool is_causal, shares_keys;  // the launch decides the second

  int batches, width;  // which the kernel is not passed
  bool has_changing_sizes, is_unfused_in_library, is_flash_in_library;
};

inline bool is_attention_width(std::int64_t width) { return width == 32 || width == 64 || width == 128; }
Code attention_code(c10::ScalarType dtype, c10::ScalarType mask_dtype, std::int64_t width);
bool beats_library(const Attention& attention);
void launch(const Program& program, Attention attention, Handle stream);

}  // namespace torchtrace::cuda
