// What a convolution's window reads for one panel of output pixels, as a list of masked vector loads.
#pragma once

#include <vector>

#include "targets/cpu/layers.h"
#include "targets/cpu/vector/panel.h"

namespace torchtrace::kernels::CPU_CAPABILITY {

// Pixels of one vector that are evenly spaced in the input, for one place of the window.
struct Piece {
  Vector mask;         // all ones for its lanes, but for those that are padding
  std::int64_t first;  // where lane 0 would be in a plane
  int tap;
  int vector;
  bool starts_vector;
};

// In the order of their vectors.
inline void list_pieces(const Convolution& convolution, PanelSpan span, std::vector<Piece>& pieces) {
  const Slide& down = convolution.down;
  const Slide& across = convolution.across;
  const auto within = [](Vector at, std::int64_t first, std::int64_t end) {
    return (at >= Vector(static_cast<float>(first))) & (at < Vector(static_cast<float>(end)));
  };
  const Vector lanes = Vector::arange(0.0F, 1.0F);
  // Then the end of a row is followed by the start of the next, in the input as in the output.
  const bool rows_join = across.output * across.stride == down.stride * across.input;
  pieces.clear();
  for (int vector = 0; vector < span.vectors(); ++vector) {
    const std::int64_t start = span.first + vector * kLanes;
    const std::int64_t count = std::min(kLanes, span.first + span.count - start);
    std::array<float, kLanes> rows{};
    std::array<float, kLanes> columns{};
    for (std::int64_t lane = 0, y = start / across.output, x = start % across.output; lane < kLanes; ++lane) {
      rows[lane] = static_cast<float>(down.source(y, 0));
      columns[lane] = static_cast<float>(across.source(x, 0));
      if (++x == across.output) x = 0, ++y;
    }
    for (std::int64_t lane = 0; lane < count;) {
      const std::int64_t x = (start + lane) % across.output;
      const std::int64_t end = rows_join ? count : std::min(count, lane + across.output - x);
      const std::int64_t first =
          down.source((start + lane) / across.output, 0) * across.input + across.source(x - lane, 0);
      int tap = 0;
      for (std::int64_t lower = 0; lower < down.window * down.dilation; lower += down.dilation) {
        const Vector mask =
            within(lanes, lane, end) & within(Vector::loadu(rows.data()), -lower, down.input - lower);
        for (std::int64_t further = 0; further < across.window * across.dilation;
             further += across.dilation) {
          pieces.push_back({mask & within(Vector::loadu(columns.data()), -further, across.input - further),
                            first + lower * across.input + further, tap++, vector, lane == 0});
        }
      }
      lane = end;
    }
  }
}

// Loads every `step`th element. kStep is that, or 0 if it is neither 1 nor 2.
template <int kStep>
struct Spaced {
  const float* data;
  std::int64_t size;
  std::int64_t step;

  [[gnu::always_inline]] Vector load(std::int64_t first) const {
    if (kStep == 0 || first < 0 || first + kStep * kLanes > size) [[unlikely]]
      return load_each(first);
    __builtin_prefetch(data + first + kStep * kPanelWidth, 0, 2);  // for the next panel
    if constexpr (kStep == 2)
      return at::vec::deinterleave2(Vector::loadu(data + first), Vector::loadu(data + first + kLanes)).first;
    return Vector::loadu(data + first);
  }

  [[gnu::noinline]] Vector load_each(std::int64_t first) const {
    std::array<float, kLanes> values{};
    for (std::int64_t lane = 0, at = first; lane < kLanes; ++lane, at += step)
      values[lane] = at >= 0 && at < size ? data[at] : 0;
    return Vector::loadu(values.data());
  }
};

}  // namespace torchtrace::kernels::CPU_CAPABILITY
