// Loops that reduce each row of a tile to one element.
#pragma once

#include <ATen/cpu/vec/functional_base.h>
#include <ATen/cpu/vec/vec.h>
#include <ATen/native/cpu/moments_utils.h>

#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "targets/cpu/vector/pointwise.h"

namespace torchtrace::kernels::CPU_CAPABILITY {

// A sum that cancels keeps the rounding errors of its large terms, so two orders of addition can differ by
// more than any tolerance on the result. This is the order of PyTorch's x86 kernel: four interleaved groups
// of `kLanes` running sums, which move up a level after 16, 256 and 4096 steps.
template <typename T, int kLanes, int kLevels = 4>
class CascadeSum {
 public:
  using Element = T;

  [[gnu::always_inline]] void add(const T* data, std::int64_t count) {
    for (; count >= kStep; count -= kStep, data += kStep) {
      for (int group = 0; group < kGroups; ++group) sums_[0][group] += load(data + group * kLanes);
      if (kLevels == 1 || ++steps_ % 16 != 0) continue;
      promote(0);
      if (steps_ % 256 == 0) promote(1);
      if (steps_ % 4096 == 0) promote(2);
    }
  }

  [[gnu::always_inline]] T finish(const T* data, std::int64_t count) {
    add(data, count);
    data += count - count % kStep;
    count %= kStep;
    Lanes totals[kGroups];
    for (int group = 0; group < kGroups; ++group) {
      totals[group] = sums_[0][group];
      for (int level = 1; level < kLevels; ++level) totals[group] += sums_[level][group];
    }
    for (; count >= kLanes; count -= kLanes, data += kLanes) totals[0] += load(data);
    const Lanes lanes = totals[0] + totals[1] + totals[2] + totals[3];
    T total = 0;
    for (std::int64_t i = 0; i < count; ++i) total += data[i];
    for (int lane = 0; lane < kLanes; ++lane) total += lanes[lane];
    return total;
  }

 private:
  using Lanes [[gnu::vector_size(kLanes * sizeof(T))]] = T;
  static constexpr int kGroups = 4;
  static constexpr int kStep = kGroups * kLanes;
  static_assert(kCarryStep % kStep == 0);

  [[gnu::always_inline]] static Lanes load(const T* data) {
    Lanes lanes;
    std::memcpy(&lanes, data, sizeof lanes);
    return lanes;
  }

  [[gnu::always_inline]] void promote(int level) {
    for (int group = 0; group < kGroups && level + 1 < kLevels; ++group) {
      sums_[level + 1][group] += sums_[level][group];
      sums_[level][group] = Lanes{};
    }
  }

  Lanes sums_[kLevels][kGroups] = {};
  std::int64_t steps_ = 0;
};

// The largest or smallest element, or NaN if there is one.
template <typename T, bool kIsMax>
class Extremum {
 public:
  using Element = T;

  [[gnu::always_inline]] void add(const T* data, std::int64_t count) {
    if (!has_started_) best_ = data[0];
    has_started_ = true;
    if constexpr (std::is_floating_point_v<T>) {
      if (count >= Vector::size()) return add_vectors(data, count);
    }
    T best = best_;
    for (std::int64_t i = 0; i < count; ++i) best = better(best, data[i]);
    best_ = best;
  }

  [[gnu::always_inline]] T finish(const T* data, std::int64_t count) {
    add(data, count);
    return value_of(best_);
  }

 private:
  using Vector = at::vec::Vectorized<T>;

  static T better(T best, T value) {
    return (kIsMax ? value > best : value < best) || std::isnan(value) ? value : best;
  }

  // The plain instructions drop NaNs, so those are looked for on the side.
  [[gnu::always_inline]] void add_vectors(const T* data, std::int64_t count) {
    const auto pick = [](const Vector& left, const Vector& right) {
      return kIsMax ? at::vec::clamp_min(left, right) : at::vec::clamp_max(left, right);
    };
    Vector best = Vector::loadu(data + count - Vector::size());
    Vector nans = best.isnan();
    for (std::int64_t i = 0; i + Vector::size() < count; i += Vector::size()) {
      const Vector next = Vector::loadu(data + i);
      best = pick(best, next);
      nans = nans | next.isnan();
    }
    const T found = at::vec::vec_reduce_all<T>(pick, best);
    best_ = better(best_, nans.has_inf_nan() ? std::numeric_limits<T>::quiet_NaN() : found);
  }

  T best_{};
  bool has_started_ = false;
};

template <typename Reducer>
void reduce(const Tile& tile) {
  using T = typename Reducer::Element;
  const T* const data = static_cast<const T*>(tile.operands[0]);
  T* const result = static_cast<T*>(tile.result);
  if (tile.carry == nullptr) {
    const std::int64_t length = tile.row_length;
    for (std::int64_t row = 0, first = 0; first < tile.count; ++row, first += length)
      result[row] = Reducer().finish(data + first, length);
    return;
  }
  Reducer reducer;
  static_assert(sizeof reducer <= sizeof(Carry));
  std::memcpy(static_cast<void*>(&reducer), tile.carry, sizeof reducer);
  if (result != nullptr) {
    *result = reducer.finish(data, tile.count);
  } else {
    reducer.add(data, tile.count);
    std::memcpy(tile.carry, &reducer, sizeof reducer);
  }
}

template <typename T>
void sum(const Tile& tile) {
  constexpr int kLanes = 32 / sizeof(T);
  if (tile.row_length < kLanes) return reduce<CascadeSum<T, 1, 1>>(tile);
  // Short rows never leave the first level, and then the sums fit in registers.
  if (tile.row_length < 16 * 4 * kLanes) return reduce<CascadeSum<T, kLanes, 1>>(tile);
  reduce<CascadeSum<T, kLanes>>(tile);
}

template <typename T>
void running_sum(const Tile& tile) {
  const T* const data = static_cast<const T*>(tile.operands[0]);
  T* result = static_cast<T*>(tile.result);
  const auto add = [](const at::vec::Vectorized<T>& x, const at::vec::Vectorized<T>& y) { return x + y; };
  for (std::int64_t first = 0; first < tile.count; first += tile.row_length)
    *result++ = at::vec::reduce_all<T>(add, data + first, tile.row_length);
}

struct Moments {
  float mean;
  float variance;
};

// By PyTorch's own routine: a norm divides the mean's rounding error by the deviation, which may be tiny.
inline void moments(const Tile& tile) {
  const auto* const data = static_cast<const float*>(tile.operands[0]);
  auto* result = static_cast<Moments*>(tile.result);
  for (std::int64_t first = 0; first < tile.count; first += tile.row_length) {
    const auto [mean, variance] = at::native::RowwiseMoments(data + first, tile.row_length);
    *result++ = {mean, variance};
  }
}

// For this type the routine takes another order, which decides whether an overflow gives infinity or NaN.
inline void moments_of_bfloat16(const Tile& tile) {
  const auto* const data = static_cast<const float*>(tile.operands[0]);
  auto* result = static_cast<Moments*>(tile.result);
  std::array<c10::BFloat16, kLongestWholeRow> row;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  for (std::int64_t first = 0; first < tile.count; first += tile.row_length) {
    at::vec::convert(data + first, row.data(), tile.row_length);
    const auto [mean, variance] = at::native::RowwiseMoments(row.data(), tile.row_length);
    *result++ = {mean, variance};
  }
}

}  // namespace torchtrace::kernels::CPU_CAPABILITY
