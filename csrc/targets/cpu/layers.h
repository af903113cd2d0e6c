// Convolution, pooling and attention. Like the product, they read their operands where they lie and keep
// nothing. Each gives the same bits on any number of PyTorch's threads, and any number of calls may run at
// once.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

#include "targets/cpu/access.h"

namespace torchtrace::kernels {

// How a window slides along one side of an image.
struct Slide {
  std::int64_t input, output;  // lengths
  std::int64_t window, stride, padding, dilation;

  // Where the input is read for one place of the output and of the window. It may be outside.
  std::int64_t source(std::int64_t place, std::int64_t tap) const {
    return place * stride - padding + tap * dilation;
  }
  bool has(std::int64_t at) const { return at >= 0 && at < input; }
};

// All tensors are contiguous float32, with channels before rows and columns.
struct Convolution {
  std::int64_t images, groups;
  std::int64_t inputs, outputs;  // channels of each group
  Slide down, across;
  const float* input;
  const float* weight;
  const float* bias;  // or null
  float* result;

  std::int64_t taps() const { return down.window * across.window; }
  std::int64_t pixels() const { return down.output * across.output; }
  bool is_depthwise() const { return inputs == 1 && outputs == 1; }
};

struct MaxPool {
  std::int64_t planes;
  Slide down, across;
  const float* input;
  float* result;
};

// Strides are in elements, and rows are contiguous.
struct Heads {
  const void* data;
  std::int64_t batch_stride, head_stride, row_stride;
};

struct Attention {
  c10::ScalarType dtype;  // of the mask too, which is added to the scores
  std::int64_t batches, heads, heads_per_key, queries, keys, width;
  Heads query, key, value, mask, result;  // the mask's data may be null
  float scale;
  bool is_causal;
  Heads log_totals{};  // of each query's weights before they are scaled, in float32. The data may be null
};

// Of float32 attention, whose `result` and `log_totals` are given.
struct AttentionGradients {
  Attention attention;
  Heads of_result;
  Heads of_query, of_key, of_value;
};

// The gradient of an embedding's table: for each row, the sum of the gradients of its lookups.
struct TableGradient {
  std::int64_t rows, width, lookups, padding_row;
  const float* gradient;
  const std::int64_t* indices;
  BoundAccess index_access;
  float* result = nullptr;
};

// These go by the processor and the sizes, never by timing or the pointers. `run` needs them to be true.
bool beats_library(const Convolution& convolution);
bool beats_library(const MaxPool& pool);
inline bool beats_library(const TableGradient& /*table*/) { return true; }
bool beats_library(const Attention& attention);
bool beats_library(const AttentionGradients& pass);

void run(const Convolution& convolution);
void run(const MaxPool& pool);
void run(const TableGradient& table);
// False if a result is NaN or infinite. Where PyTorch has those depends on the sizes, so it has to do the
// call.
bool run(const Attention& attention);
bool run(const AttentionGradients& pass);

}  // namespace torchtrace::kernels
