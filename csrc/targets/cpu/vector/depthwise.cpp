// A plane is copied between zeros. Each place of the window is then one offset from every pixel, so vectors
// run on across the ends of rows, and what they compute in the margins is dropped.
#include "targets/cpu/parallel.h"
#include "targets/cpu/scratch.h"
#include "targets/cpu/vector/floats.h"
#include "targets/cpu/vector/layers.h"

namespace torchtrace::kernels::CPU_CAPABILITY {
namespace {

constexpr int kAtOnce = 8;  // vectors, which is enough to keep the multipliers busy

void copy_rows(const float* from, std::int64_t from_pitch, float* to, std::int64_t to_pitch,
               std::int64_t rows, std::int64_t width) {
  for (; rows > 0; --rows, from += from_pitch, to += to_pitch) {
    for (std::int64_t x = 0; x < width; x += kLanes)
      store_rounded(load_floats(from + x, width - x), to + x, width - x);
  }
}

template <int kVectors>
void slide(const Convolution& convolution, const float* weight, float bias, const float* padded,
           std::int64_t pitch, float* sums_out) {
  auto sums = vectors_from<kVectors>([](int) { return Vector(0.0F); });
  for (std::int64_t y = 0; y < convolution.down.window; ++y, padded += convolution.down.dilation * pitch) {
    for (std::int64_t x = 0; x < convolution.across.window; ++x) {
      const Vector factor(*weight++);
      const float* const source = padded + x * convolution.across.dilation;
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i)
        sums[i] = at::vec::fmadd(factor, Vector::loadu(source + i * kLanes), sums[i]);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kVectors; ++i) (sums[i] + Vector(bias)).store(sums_out + i * kLanes);
}

}  // namespace

void convolve_depthwise(const Convolution& convolution) {
  const Slide& down = convolution.down;
  const Slide& across = convolution.across;
  const std::int64_t pitch = across.input + 2 * across.padding;
  const std::int64_t length = (down.output - 1) * pitch + across.output;
  const std::int64_t room = round_up((down.input + 2 * down.padding) * pitch + kAtOnce * kLanes, kLanes);
  const std::int64_t grain = kWorthAThread / (4 * convolution.taps() * length) + 1;
  parallel_for(convolution.images * convolution.groups, grain, [&](std::int64_t begin, std::int64_t end) {
    thread_local Scratch scratch;
    auto* const padded = reinterpret_cast<float*>(scratch.at_least(2 * room * sizeof(float)));
    float* const sums = padded + room;
    std::fill_n(padded, room, 0.0F);
    for (std::int64_t plane = begin; plane < end; ++plane) {
      const std::int64_t channel = plane % convolution.groups;
      const float* const weight = convolution.weight + channel * convolution.taps();
      const float bias = convolution.bias != nullptr ? convolution.bias[channel] : 0.0F;
      copy_rows(convolution.input + plane * down.input * across.input, across.input,
                padded + down.padding * pitch + across.padding, pitch, down.input, across.input);
      std::int64_t at = 0;
      for (; length - at > kAtOnce / 2 * kLanes; at += kAtOnce * kLanes)
        slide<kAtOnce>(convolution, weight, bias, padded + at, pitch, sums + at);
      if (at < length) slide<kAtOnce / 2>(convolution, weight, bias, padded + at, pitch, sums + at);
      copy_rows(sums, pitch, convolution.result + plane * convolution.pixels(), across.output, down.output,
                across.output);
    }
  });
}

}  // namespace torchtrace::kernels::CPU_CAPABILITY
