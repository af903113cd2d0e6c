#include "targets/cpu/layers.h"

#include <algorithm>
#include <functional>

#include "targets/cpu/parallel.h"
#include "targets/cpu/processor.h"
#include "targets/cpu/vector/layers.h"

namespace torchtrace::kernels {

bool beats_library(const Convolution& convolution) {
  const std::int64_t work = convolution.groups * convolution.outputs * convolution.inputs *
                            convolution.taps() * convolution.pixels() * convolution.images;
  // Coordinates are compared as floats.
  const auto reach = [](const Slide& slide) { return slide.input + 2 * slide.padding + 64 * slide.stride; };
  const bool fits =
      std::max(reach(convolution.down), reach(convolution.across)) < (1 << 23) && convolution.taps() <= 1024;
  // Vectors run along the pixels, and each that is gathered has to serve several output channels.
  if (this_processor().layers == nullptr || !fits || work < (1 << 17) || convolution.pixels() < 16)
    return false;
  // The scratch memory of a depthwise one is two planes.
  if (convolution.is_depthwise())
    return convolution.down.stride == 1 && convolution.across.stride == 1 &&
           convolution.pixels() <= (1 << 16) && convolution.taps() <= 25;
  // The library packs the weight on each call, which a batch of small images pays for.
  if (convolution.images > 4 && convolution.pixels() < 100 && convolution.taps() > 1) return false;
  return convolution.outputs >= (convolution.groups > 1 ? 32 : 12);
}

bool beats_library(const MaxPool& pool) {
  return this_processor().layers != nullptr && pool.across.input >= 8;
}

bool beats_library(const Attention& attention) {
  const Processor& processor = this_processor();
  if (processor.layers == nullptr || attention.width < 16) return false;
  // PyTorch reads values that no query sees, and passes on their NaNs.
  if (attention.is_causal && attention.keys > attention.queries) return false;
  if (attention.queries <= kFewQueries) return true;
  // A tile's scores have to stay in the second-level cache. A tuned library wins sooner, and with half types
  // that the processor multiplies as they are.
  const bool is_library_tuned =
      attention.dtype == c10::kFloat ? !processor.has_slow_blas : processor.has_bfloat16;
  return attention.keys <= (is_library_tuned ? 128 : 2048);
}

bool beats_library(const AttentionGradients& pass) {
  return pass.attention.queries > kFewQueries && beats_library(pass.attention);
}

void run(const Convolution& convolution) { this_processor().layers->convolve(convolution); }
void run(const MaxPool& pool) { this_processor().layers->pool(pool); }

void run(const TableGradient& table) {
  parallel_for(table.rows, kWorthAThread / table.width + 1, [&](std::int64_t begin, std::int64_t end) {
    std::fill(table.result + begin * table.width, table.result + end * table.width, 0.0F);
    for (std::int64_t lookup = 0; lookup < table.lookups; ++lookup) {
      const std::int64_t row = table.indices[offset_of(table.index_access, lookup)];
      if (row < begin || row >= end || row == table.padding_row) continue;
      float* const sum = table.result + row * table.width;
      std::transform(sum, sum + table.width, table.gradient + lookup * table.width, sum, std::plus());
    }
  });
}

bool run(const Attention& attention) { return this_processor().layers->attend(attention); }
bool run(const AttentionGradients& pass) { return this_processor().layers->differentiate_attention(pass); }

}  // namespace torchtrace::kernels
