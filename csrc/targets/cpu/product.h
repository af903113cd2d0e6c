// The matrix product of a linear layer. It reads the weight as it is, or a copy that the caller keeps.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

namespace torchtrace::kernels {

// Strides are in elements.
struct Matrix {
  const void* data;
  std::int64_t row_stride;
  std::int64_t column_stride;
};

// result[rows, columns] = left[rows, depth] @ right[depth, columns] + bias[columns]
struct Product {
  c10::ScalarType dtype;
  std::int64_t rows, depth, columns;
  Matrix left, right;
  const void* bias;  // contiguous, or null
  void* result;      // contiguous
};

// Whether run can do this, and should be faster than at::addmm. It goes by the processor, the dtype, the
// sizes and the strides, never by timing or the pointers, so that a program repeats its results.
bool beats_library(const Product& product);

// Adds in float32 and rounds once, to the same bits on any number of PyTorch's threads. It needs AVX2 or
// AVX-512; float32, bfloat16 or float16; either stride 1 in `right`; and a column stride of 1 in `left`,
// unless beats_library says yes. Otherwise it throws. Any number of calls may run at once.
void run(const Product& product);

// For a caller that may keep a copy of the weight, which the kernel then reads in order.
bool gains_from_packing(const Product& product);
// In floats. It depends only on the sizes of `right`, as does the copy.
std::int64_t packed_size(const Product& product);
void pack_weight(const Product& product, float* packed);
void run_packed(const Product& product, const float* packed);

}  // namespace torchtrace::kernels
