// The largest of a window is found down its rows first, and then across.
#include <limits>

#include "targets/cpu/parallel.h"
#include "targets/cpu/scratch.h"
#include "targets/cpu/vector/floats.h"
#include "targets/cpu/vector/layers.h"

namespace torchtrace::kernels::CPU_CAPABILITY {
namespace {

void pool_down(const MaxPool& pool, const float* plane, std::int64_t row, float* largest) {
  const std::int64_t width = pool.across.input;
  for (std::int64_t x = 0; x < width; x += kLanes) {
    Vector most(-std::numeric_limits<float>::infinity());
    for (std::int64_t tap = 0; tap < pool.down.window; ++tap) {
      const std::int64_t y = pool.down.source(row, tap);
      if (pool.down.has(y)) most = at::vec::maximum(most, load_floats(plane + y * width + x, width - x));
    }
    store_rounded(most, largest + x, width - x);
  }
}

// `padded` starts where the first window does. It is overwritten.
void pool_across(const Slide& across, float* padded, float* result) {
  for (std::int64_t x = 0; x <= (across.output - 1) * across.stride; x += kLanes) {
    Vector most = Vector::loadu(padded + x);
    for (std::int64_t tap = 1; tap < across.window; ++tap)
      most = at::vec::maximum(most, Vector::loadu(padded + x + tap * across.dilation));
    most.store(padded + x);
  }
  for (std::int64_t x = 0; x < across.output; ++x) result[x] = padded[x * across.stride];
}

}  // namespace

void pool(const MaxPool& pool) {
  const Slide& across = pool.across;
  const std::int64_t reach =
      (across.output - 1) * across.stride + (across.window - 1) * across.dilation + kLanes;
  const std::int64_t length = std::max(reach, across.padding + across.input);
  const std::int64_t plane = pool.down.input * across.input;
  parallel_for(pool.planes, kWorthAThread / (16 * plane) + 1, [&](std::int64_t begin, std::int64_t end) {
    thread_local Scratch scratch;
    auto* const padded = reinterpret_cast<float*>(scratch.at_least(length * sizeof(float)));
    for (std::int64_t row = begin * pool.down.output; row < end * pool.down.output; ++row) {
      std::fill(padded, padded + across.padding, -std::numeric_limits<float>::infinity());
      std::fill(padded + across.padding + across.input, padded + length,
                -std::numeric_limits<float>::infinity());
      pool_down(pool, pool.input + row / pool.down.output * plane, row % pool.down.output,
                padded + across.padding);
      pool_across(across, padded, pool.result + row * across.output);
    }
  });
}

}  // namespace torchtrace::kernels::CPU_CAPABILITY
