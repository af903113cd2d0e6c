// What attention and its backward pass share.
#pragma once

#include <ATen/cpu/vec/functional.h>

#include <cmath>
#include <limits>

#include "targets/cpu/layers.h"
#include "targets/cpu/vector/panel.h"

namespace torchtrace::kernels::CPU_CAPABILITY {

inline constexpr float kHidden = -std::numeric_limits<float>::infinity();

template <typename T>
const T* row_of(const Heads& heads, std::int64_t batch, std::int64_t head, std::int64_t row) {
  return static_cast<const T*>(heads.data) + batch * heads.batch_stride + head * heads.head_stride +
         row * heads.row_stride;
}

// For an argument that is at most about 0. exp_u20 gives 0 for -inf, but also for NaN.
inline Vector exponential(Vector x) { return x.exp_u20() | x.isnan(); }

inline float total_of(Vector vector) {
  return at::vec::vec_reduce_all<float>([](Vector left, Vector right) { return left + right; }, vector);
}

// x * 0 is NaN unless x is finite.
inline bool has_nan(Vector vector) { return std::isnan(total_of(vector)); }

// Makes a row of each query into a column of the panel. Lanes past the last query are zero.
inline void gather_columns(const float* rows, std::int64_t stride, PanelSpan span, std::int64_t length,
                           float* panel) {
  for (std::int64_t i = 0; i < length && span.count % kLanes != 0; ++i)
    Vector(0.0F).store(panel + i * kPanelWidth + (span.vectors() - 1) * kLanes);
  transpose(rows, stride, panel, kPanelWidth, span.count, length);
}

// Scales and masks the products of a vector of queries with each key.
class Scoring {
 public:
  // `mask` is those queries' part of a panel.
  Scoring(const Attention& attention, std::int64_t first_query, const float* mask)
      : queries_(Vector::arange(static_cast<float>(first_query), 1.0F)),
        scale_(attention.scale),
        mask_(attention.mask.data != nullptr ? mask : nullptr),
        seen_by_all_(attention.is_causal ? first_query : attention.keys) {}

  [[gnu::always_inline]] Vector operator()(std::int64_t key, Vector product) const {
    Vector score = product * scale_;
    if (mask_ != nullptr) score = score + Vector::loadu(mask_ + key * kPanelWidth);
    if (key <= seen_by_all_) return score;
    return Vector::blendv(score, Vector(kHidden), queries_ < Vector(static_cast<float>(key)));
  }

 private:
  Vector queries_;
  Vector scale_;
  const float* mask_;
  std::int64_t seen_by_all_;
};

}  // namespace torchtrace::kernels::CPU_CAPABILITY
