// Vectors run along an image's pixels, as it lies. So no layout changes, and the weight is read in place.
#include <span>

#include "targets/cpu/parallel.h"
#include "targets/cpu/scratch.h"
#include "targets/cpu/vector/layers.h"
#include "targets/cpu/vector/windows.h"

namespace torchtrace::kernels::CPU_CAPABILITY {
namespace {

// Each slice of the depth is summed from zero, which keeps the error of a long one down.
constexpr std::int64_t kSliceDepth = 384;

// One thread's step.
struct Cell {
  std::int64_t image, group;
  std::int64_t first, count;  // of the group's output channels
  PanelSpan span;
  std::span<const Piece> pieces;
};

// The panel gets a row for each place of the window in each of the channels.
template <int kStep>
void gather(Spaced<kStep> input, std::span<const Piece> pieces, std::int64_t start, std::int64_t plane,
            std::int64_t channels, std::int64_t taps, float* panel) {
  constexpr std::int64_t kAtOnce = 8;  // so few that their planes stay in the first-level cache
  for (std::int64_t channel = 0; channel < channels; channel += kAtOnce) {
    const std::int64_t count = std::min(kAtOnce, channels - channel);
    for (const Piece& piece : pieces) {
      const Vector mask = piece.mask;
      const bool starts = piece.starts_vector;
      float* place = panel + (channel * taps + piece.tap) * kPanelWidth + piece.vector * kLanes;
      std::int64_t first = start + channel * plane + piece.first;
      for (std::int64_t i = 0; i < count; ++i, place += taps * kPanelWidth, first += plane) {
        const Vector values = input.load(first) & mask;
        (starts ? values : values | Vector::loadu(place)).store(place);
      }
    }
  }
}

template <int kStep>
void convolve_cell(const Convolution& convolution, const Cell& cell) {
  const std::int64_t taps = convolution.taps();
  const std::int64_t depth = convolution.inputs * taps;
  const std::int64_t plane = convolution.down.input * convolution.across.input;
  const Spaced<kStep> input = {convolution.input,
                               convolution.images * convolution.groups * convolution.inputs * plane,
                               convolution.across.stride};
  const std::int64_t group = cell.image * convolution.groups + cell.group;
  const std::int64_t output = cell.group * convolution.outputs + cell.first;
  const std::int64_t slice = divide_up(convolution.inputs, divide_up(depth, kSliceDepth));
  thread_local Scratch scratch;
  auto* const panel = reinterpret_cast<float*>(scratch.at_least(slice * taps * kPanelWidth * sizeof(float)));
  for (std::int64_t channel = 0; channel < convolution.inputs; channel += slice) {
    const std::int64_t count = std::min(slice, convolution.inputs - channel);
    const bool is_last = channel + count == convolution.inputs;
    gather(input, cell.pieces, (group * convolution.inputs + channel) * plane, plane, count, taps, panel);
    multiply({.rows = cell.count,
              .depth = count * taps,
              .columns = cell.span.count,
              .left = convolution.weight + output * depth + channel * taps,
              .row_stride = depth,
              .depth_stride = 1,
              .panel = panel,
              .result = convolution.result +
                        (group * convolution.outputs + cell.first) * convolution.pixels() + cell.span.first,
              .result_stride = convolution.pixels(),
              .adds_to_result = channel > 0,
              .row_bias = convolution.bias != nullptr && is_last ? convolution.bias + output : nullptr});
  }
}

}  // namespace

void convolve(const Convolution& convolution) {
  if (convolution.is_depthwise()) return convolve_depthwise(convolution);
  const std::int64_t groups = convolution.groups;
  const std::int64_t channels = convolution.outputs;
  const std::int64_t panels = PanelSpan::count_in(convolution.pixels());
  const std::int64_t wholes = convolution.images * groups * panels;
  // Threads that share a panel each gather it, so they do only where there are too few to go round.
  const std::int64_t threads = thread_count();
  const std::int64_t parts =
      wholes < 4 * threads ? std::min(threads, divide_up(channels, 4 * kPanelRows)) : 1;
  const std::int64_t work = channels / parts * convolution.inputs * convolution.taps() * kPanelWidth;
  const std::int64_t stride = convolution.across.stride;
  const auto run = stride == 1 ? convolve_cell<1> : stride == 2 ? convolve_cell<2> : convolve_cell<0>;

  parallel_for(wholes * parts, kWorthAThread / work + 1, [&](std::int64_t begin, std::int64_t end) {
    std::vector<Piece> pieces;
    std::int64_t listed = -1;
    for (std::int64_t index = begin; index < end; ++index) {
      const std::int64_t part = index / wholes;
      const std::int64_t panel = index / groups % panels;
      const PanelSpan span = PanelSpan::of(convolution.pixels(), panel);
      if (std::exchange(listed, panel) != panel) list_pieces(convolution, span, pieces);
      const std::int64_t first = channels * part / parts;
      run(convolution, {index % wholes / groups / panels, index % groups, first,
                        channels * (part + 1) / parts - first, span, pieces});
    }
  });
}

}  // namespace torchtrace::kernels::CPU_CAPABILITY
