// Keys and values are read where they lie, also when heads share them. Everything is computed in float32.
#include <atomic>
#include <cmath>
#include <limits>
#include <optional>

#include "targets/cpu/parallel.h"
#include "targets/cpu/scratch.h"
#include "targets/cpu/vector/heads.h"
#include "targets/cpu/vector/layers.h"
#include "targets/cpu/vector/panel.h"

namespace torchtrace::kernels::CPU_CAPABILITY {
namespace {

// A query that may see no key gives zeros, as in PyTorch.
Vector to_subtract(Vector largest) {
  return Vector::blendv(largest, Vector(0.0F), largest == Vector(kHidden));
}
Vector log_total(Vector subtracted, Vector total) {
  return subtracted + Vector::blendv(total, Vector(1.0F), total == Vector(0.0F)).log();
}
Vector to_scale_by(Vector total) {
  return Vector::blendv(total.reciprocal(), Vector(0.0F), total == Vector(0.0F));
}

// Vectors run along a head's width.
template <typename T>
bool attend_one(const Attention& attention, std::int64_t batch, std::int64_t head, std::int64_t query,
                float* scores) {
  const std::int64_t width = attention.width;
  const std::int64_t keys = attention.is_causal ? std::min(attention.keys, query + 1) : attention.keys;
  const T* const asked = row_of<T>(attention.query, batch, head, query);
  const T* const mask =
      attention.mask.data != nullptr ? row_of<T>(attention.mask, batch, head, query) : nullptr;
  const T* key = row_of<T>(attention.key, batch, head / attention.heads_per_key, 0);
  float largest = kHidden;
  for (std::int64_t j = 0; j < keys; ++j, key += attention.key.row_stride) {
    Vector sum(0.0F);
    for (std::int64_t i = 0; i < width; i += kLanes)
      sum = at::vec::fmadd(load_floats(asked + i, width - i), load_floats(key + i, width - i), sum);
    scores[j] = total_of(sum) * attention.scale + (mask != nullptr ? static_cast<float>(mask[j]) : 0.0F);
    largest = std::max(largest, scores[j]);
  }
  std::fill_n(scores + keys, kLanes, kHidden);
  Vector total(0.0F);
  for (std::int64_t j = 0; j < keys; j += kLanes) {
    const Vector weights = exponential(Vector::loadu(scores + j) - to_subtract(Vector(largest)));
    weights.store(scores + j);
    total = total + weights;
  }

  const Vector factor = to_scale_by(Vector(total_of(total)));
  if (attention.log_totals.data != nullptr) {
    log_total(to_subtract(Vector(largest)), Vector(total_of(total)))
        .store(const_cast<float*>(row_of<float>(attention.log_totals, batch, head, query)), 1);
  }
  const T* const values = row_of<T>(attention.value, batch, head / attention.heads_per_key, 0);
  T* const result = const_cast<T*>(row_of<T>(attention.result, batch, head, query));
  Vector witness(0.0F);
  constexpr std::int64_t kKeysInASum = 128;  // which keeps the error of many down
  for (std::int64_t i = 0; i < width; i += 4 * kLanes) {
    auto totals = vectors_from<4>([](int) { return Vector(0.0F); });
    for (std::int64_t first = 0; first < keys; first += kKeysInASum) {
      auto sums = vectors_from<4>([](int) { return Vector(0.0F); });
      for (std::int64_t j = first; j < std::min(keys, first + kKeysInASum); ++j) {
        const T* const row = values + j * attention.value.row_stride + i;
#pragma GCC unroll 4
        for (int v = 0; v < 4; ++v)
          sums[v] = at::vec::fmadd(Vector(scores[j]), load_floats(row + v * kLanes, width - i - v * kLanes),
                                   sums[v]);
      }
      totals = vectors_from<4>([&](int v) { return totals[v] + sums[v]; });
    }
    for (int v = 0; v < 4 && i + v * kLanes < width; ++v) {
      const Vector results = totals[v] * factor;
      store_rounded(results, result + i + v * kLanes, width - i - v * kLanes);
      witness = witness | (results * Vector(0.0F));
    }
  }
  return !has_nan(witness);
}

// Vectors run along the queries, so that the softmax needs no sum across one.
template <typename T>
class PanelAttention {
 public:
  static std::int64_t floats_needed(const Attention& attention) {
    return (2 * attention.keys + attention.width + std::max(attention.width, attention.keys)) * kPanelWidth +
           2 * attention.keys * attention.width;
  }

  PanelAttention(const Attention& attention, float* memory)
      : attention_(attention),
        scores_(memory),
        mask_(scores_ + attention.keys * kPanelWidth),
        columns_(mask_ + attention.keys * kPanelWidth),
        rows_(columns_ + attention.width * kPanelWidth),
        widened_(rows_ + std::max(attention.width, attention.keys) * kPanelWidth) {}

  bool run(std::int64_t batch, std::int64_t head, PanelSpan span) {
    const Attention& attention = attention_;
    const std::int64_t width = attention.width;
    const std::int64_t keys =
        attention.is_causal ? std::min(attention.keys, span.first + span.count) : attention.keys;
    const std::int64_t padded = span.vectors() * kLanes;
    const Rows key = as_floats(row_of<T>(attention.key, batch, head / attention.heads_per_key, 0),
                               attention.key.row_stride, keys, width, widened_);
    const Rows value = as_floats(row_of<T>(attention.value, batch, head / attention.heads_per_key, 0),
                                 attention.value.row_stride, keys, width, widened_ + keys * width);
    if (attention.mask.data != nullptr) {
      // Heads follow each other, and mostly have one mask.
      const T* const mask = row_of<T>(attention.mask, batch, head, span.first);
      if (mask != last_mask_ || span.first != last_first_)
        gather(mask, attention.mask.row_stride, span, keys, mask_);
      last_mask_ = mask;
      last_first_ = span.first;
    }
    gather(row_of<T>(attention.query, batch, head, span.first), attention.query.row_stride, span, width,
           columns_);
    multiply({keys, width, padded, key.data, key.stride, 1, columns_, scores_, kPanelWidth});

    std::array<Vector, kPanelVectors> factors;
    for (int i = 0; i < span.vectors(); ++i) factors[i] = weigh(keys, span.first + i * kLanes, i * kLanes);
    for (std::int64_t i = 0; i < span.count && attention.log_totals.data != nullptr; ++i)
      *const_cast<float*>(row_of<float>(attention.log_totals, batch, head, span.first + i)) = log_totals_[i];
    constexpr std::int64_t kKeysInASum = 256;
    for (std::int64_t j = 0; j < keys; j += kKeysInASum) {
      multiply({width, std::min(kKeysInASum, keys - j), padded, value.data + j * value.stride, 1,
                value.stride, scores_ + j * kPanelWidth, columns_, kPanelWidth, j > 0});
    }
    Vector witness(0.0F);
    for (float* row = columns_; row != columns_ + width * kPanelWidth; row += kPanelWidth) {
      for (int i = 0; i < span.vectors(); ++i) {
        const Vector results = Vector::loadu(row + i * kLanes) * factors[i];
        results.store(row + i * kLanes);
        witness = witness | (results * Vector(0.0F));
      }
    }

    transpose(columns_, kPanelWidth, rows_, width, width, span.count);
    for (std::int64_t query = 0; query < span.count; ++query) {
      T* const result = const_cast<T*>(row_of<T>(attention.result, batch, head, span.first + query));
      for (std::int64_t i = 0; i < width; i += kLanes)
        store_rounded(load_floats(rows_ + query * width + i, width - i), result + i, width - i);
    }
    return !has_nan(witness);
  }

 private:
  struct Rows {
    const float* data;
    std::int64_t stride;
  };

  static Rows as_floats(const T* data, std::int64_t stride, std::int64_t rows, std::int64_t width,
                        float* room) {
    if constexpr (std::is_same_v<T, float>) {
      return {data, stride};
    } else {
      for (std::int64_t row = 0; row < rows; ++row) {
        for (std::int64_t i = 0; i < width; i += kLanes)
          store_rounded(load_floats(data + row * stride + i, width - i), room + row * width + i, width - i);
      }
      return {room, width};
    }
  }

  void gather(const T* data, std::int64_t stride, PanelSpan span, std::int64_t length, float* panel) {
    const Rows rows = as_floats(data, stride, span.count, length, rows_);
    gather_columns(rows.data, rows.stride, span, length, panel);
  }

  // Turns one vector of queries' scores into weights, and returns what they are still to be scaled by.
  Vector weigh(std::int64_t keys, std::int64_t first_query, std::int64_t lane) {
    const Scoring scoring(attention_, first_query, mask_ + lane);
    float* const scores = scores_ + lane;
    Vector largest(kHidden);
    for (std::int64_t j = 0; j < keys; ++j) {
      const Vector score = scoring(j, Vector::loadu(scores + j * kPanelWidth));
      largest = at::vec::clamp_min(largest, score);
      score.store(scores + j * kPanelWidth);
    }
    largest = to_subtract(largest);
    constexpr std::int64_t kKeysInASum = 32;
    Vector total(0.0F);
    for (std::int64_t first = 0; first < keys; first += kKeysInASum) {
      Vector sum(0.0F);
      for (std::int64_t j = first; j < std::min(keys, first + kKeysInASum); ++j) {
        const Vector weight = exponential(Vector::loadu(scores + j * kPanelWidth) - largest);
        weight.store(scores + j * kPanelWidth);
        sum = sum + weight;
      }
      total = total + sum;
    }
    if (attention_.log_totals.data != nullptr) log_total(largest, total).store(&log_totals_[lane]);
    return to_scale_by(total);
  }

  const Attention& attention_;
  float* scores_;   // a row for each key
  float* mask_;     // likewise
  float* columns_;  // the queries, and later the results, with a row for each place of the width
  float* rows_;     // whatever is on its way to or from a panel
  float* widened_;  // keys and values of a half type
  std::array<float, kPanelWidth> log_totals_{};
  const T* last_mask_ = nullptr;
  std::int64_t last_first_ = -1;
};

template <typename T>
bool attend_in(const Attention& attention) {
  const bool is_few = attention.queries <= kFewQueries;
  const std::int64_t pieces = is_few ? attention.queries : PanelSpan::count_in(attention.queries);
  const std::int64_t work = 2 * attention.keys * attention.width * (is_few ? 8 : kPanelWidth);
  const std::int64_t floats =
      is_few ? attention.keys + 2 * kLanes : PanelAttention<T>::floats_needed(attention);
  std::atomic<bool> is_finite = true;
  parallel_for(attention.batches * pieces * attention.heads, kWorthAThread / work + 1,
               [&](std::int64_t begin, std::int64_t end) {
                 thread_local Scratch scratch;
                 auto* const memory = reinterpret_cast<float*>(scratch.at_least(floats * sizeof(float)));
                 std::optional<PanelAttention<T>> panels;
                 if (!is_few) panels.emplace(attention, memory);
                 for (std::int64_t index = begin; index < end; ++index) {
                   const std::int64_t head = index % attention.heads;
                   const std::int64_t piece = index / attention.heads % pieces;
                   const std::int64_t batch = index / attention.heads / pieces;
                   // Under a causal mask later queries cost more, so they alternate with early ones.
                   const std::int64_t place = piece % 2 == 0 ? piece / 2 : pieces - 1 - piece / 2;
                   const bool has_numbers =
                       panels ? panels->run(batch, head, PanelSpan::of(attention.queries, place))
                              : attend_one<T>(attention, batch, head, place, memory);
                   if (!has_numbers) is_finite = false;
                 }
               });
  return is_finite;
}

}  // namespace

bool attend(const Attention& attention) {
  switch (attention.dtype) {
    case c10::kBFloat16: return attend_in<c10::BFloat16>(attention);
    case c10::kHalf: return attend_in<c10::Half>(attention);
    default: return attend_in<float>(attention);
  }
}

}  // namespace torchtrace::kernels::CPU_CAPABILITY
