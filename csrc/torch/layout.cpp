#include "torch/layout.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

namespace torchtrace {
namespace {

// A dimension of size 1 comes before the one that shares its stride.
std::vector<int> innermost_first(const TensorMeta& meta) {
  std::vector<int> dims(meta.sizes.size());
  std::iota(dims.begin(), dims.end(), 0);
  std::ranges::sort(dims, {},
                    [&](int dim) { return std::tuple(meta.strides[dim], meta.sizes[dim] != 1, -dim); });
  return dims;
}

}  // namespace

Size extent_of(std::span<const Size> sizes, std::span<const Size> strides) {
  Size extent = 1;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 0) return 0;
    extent += (sizes[dim] - 1) * strides[dim];
  }
  return extent;
}

Sizes contiguous_strides(const Sizes& sizes) {
  Sizes strides(sizes.size(), 1);
  for (std::size_t dim = sizes.size(); dim-- > 1;)
    strides[dim - 1] = strides[dim] * (sizes[dim] == 0 ? 1 : sizes[dim]);
  return strides;
}

bool has_distinct_elements(const TensorMeta& meta) {
  Size extent = 1;
  for (const int dim : innermost_first(meta)) {
    if (meta.sizes[dim] < 2) continue;
    if (is_less(meta.stride(dim), extent)) return false;
    extent += (meta.size(dim) - 1) * meta.stride(dim);
  }
  return true;
}

bool is_dense(const TensorMeta& meta) {
  const Sizes sizes = meta.all_sizes();
  return has_distinct_elements(meta) && is_equal(extent_of(sizes, meta.all_strides()), product_of(sizes));
}

Sizes strides_like(const TensorMeta& example, const Sizes& sizes, const std::function<Size(int dim)>& loose) {
  Sizes strides(sizes.size());
  std::map<std::int64_t, Size> ends = {{0, 0}, {1, 1}};
  for (const int dim : innermost_first(example)) {
    const auto end = ends.find(example.strides[dim]);
    strides[dim] = end != ends.end() ? end->second : loose(dim);
    const Size next = strides[dim] * (sizes[dim] == 0 ? 1 : sizes[dim]);
    ends.try_emplace(next.hint(), next);
  }
  return strides;
}

Openings changes_between(const TensorMeta& earlier, const TensorMeta& meta) {
  Openings changes;
  for (int dim = 0; dim < meta.rank(); ++dim) {
    bool is_explained = earlier.strides[dim] == 1;
    for (int inner = 0; inner < meta.rank(); ++inner) {
      is_explained |= inner != dim && meta.sizes[inner] > 1 &&
                      meta.sizes[inner] * meta.strides[inner] == meta.strides[dim];
    }
    changes.sizes.push_back(earlier.size(dim) != meta.sizes[dim]);
    changes.strides.push_back(earlier.stride(dim) != meta.strides[dim] && !is_explained);
  }
  return changes;
}

TensorMeta with_symbols(TensorMeta meta, const Openings& openings, Symbols& symbols) {
  Sizes sizes = meta.all_sizes();
  for (int dim = 0; dim < meta.rank(); ++dim) {
    if (openings.sizes[dim] && meta.sizes[dim] > 1)
      sizes[dim] = symbols.make(meta.sizes[dim], /*is_size=*/true);
  }
  const Sizes strides = strides_like(meta, sizes, [&](int dim) {
    return openings.strides[dim] ? symbols.make(meta.strides[dim], /*is_size=*/true) : meta.strides[dim];
  });
  meta.set_layout(sizes, strides);
  return meta;
}

void simplify(TensorMeta& meta, const Symbols& symbols) {
  if (!meta.has_symbols() || symbols.replacement_count() == 0) return;
  Sizes sizes = meta.all_sizes();
  Sizes strides = meta.all_strides();
  for (Size& size : sizes) size = symbols.simplified(size);
  for (Size& stride : strides) stride = symbols.simplified(stride);
  meta.set_layout(sizes, strides);
}

TensorPattern::TensorPattern(TensorMeta described) : meta(std::move(described)) {
  if (!meta.has_symbols()) return;
  inner.assign(meta.rank(), kFree);
  for (int dim = 0; dim < meta.rank(); ++dim) {
    for (int other = 0; other < meta.rank(); ++other) {
      if (meta.sizes[other] > 1 && meta.size(other) * meta.stride(other) == meta.stride(dim))
        inner[dim] = other;
    }
  }
}

std::string to_string(const TensorPattern& pattern) {
  return to_string(pattern.meta, [](const Size& size) { return size.is_constant() ? to_string(size) : "?"; });
}

}  // namespace torchtrace
