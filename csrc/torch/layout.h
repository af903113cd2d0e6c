// Reasoning about the sizes and strides of a TensorMeta that may have symbols.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "sizes/symbols.h"
#include "torch/tensor_meta.h"

namespace torchtrace {

// How many elements lie between the first and the last, both included.
Size extent_of(std::span<const Size> sizes, std::span<const Size> strides);

Sizes contiguous_strides(const Sizes& sizes);

// Whether no two of its elements share memory. It may assume conditions.
bool has_distinct_elements(const TensorMeta& meta);

// Whether its elements fill their memory, in some order of the dimensions. It may assume conditions.
bool is_dense(const TensorMeta& meta);

// Strides for `sizes` in the order of the example's, which has their hints. Where a dimension doesn't start
// at the end of another, `loose(dim)` gives its stride.
Sizes strides_like(const TensorMeta& example, const Sizes& sizes, const std::function<Size(int dim)>& loose);

// Which of a tensor's sizes and strides may differ between calls.
struct Openings {
  std::vector<bool> sizes;
  std::vector<bool> strides;
};
// Those of `meta` that are symbols in `earlier` or differ from it. A stride only counts if no size explains
// it, as in a slice of a buffer that grows. The two have as many dimensions.
Openings changes_between(const TensorMeta& earlier, const TensorMeta& meta);

// With a new symbol for each opening. Sizes 0 and 1 stay constants.
TensorMeta with_symbols(TensorMeta meta, const Openings& openings, Symbols& symbols);

// Without the symbols that have been replaced.
void simplify(TensorMeta& meta, const Symbols& symbols);

// What a guard asks of a tensor that with_symbols has described: any size from 2 up where it has a symbol,
// and strides that follow from the sizes as they do there.
struct TensorPattern {
  explicit TensorPattern(TensorMeta described);

  static constexpr int kFree = -1;
  TensorMeta meta;
  std::vector<int> inner;  // for a stride with symbols: the dimension that ends there, or kFree
};
// As a TensorMeta's, with "?" for what is open.
std::string to_string(const TensorPattern& pattern);

}  // namespace torchtrace
