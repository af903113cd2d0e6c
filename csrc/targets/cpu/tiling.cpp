#include "targets/cpu/tiling.h"

#include <algorithm>

namespace torchtrace::kernels {
namespace {

// A few tiles fit in the first-level cache together, and each is long enough to hide the cost of an
// instruction.
constexpr std::int64_t kTileSize = 1024;
static_assert(kTileSize % kCarryStep == 0);

// Tiles that keep within the runs of strided operands can read them in place.
std::int64_t choose_tile_size(const Tiling& tiling) {
  if (tiling.columns > 1)
    return tiling.columns > kTileSize ? kTileSize : kTileSize / tiling.columns * tiling.columns;
  if (tiling.row_length > kLongestWholeRow) return kTileSize;
  std::int64_t unit = tiling.row_length;
  if (unit == 1) {
    unit = tiling.count;
    for (const BoundAccess& access : tiling.accesses) {
      if (access.runs.size() > 1) unit = std::min(unit, access.runs[0].size);
    }
    while (unit > 2 * kTileSize && unit % 2 == 0) unit /= 2;
    if (unit > 4 * kTileSize || unit == tiling.count) unit = 1;
  }
  return std::min(tiling.count,
                  unit * std::max<std::int64_t>(1, unit >= kTileSize / 2 ? 1 : kTileSize / unit));
}

// The windows of a stencil are rows with short gaps. Computing through the gaps lets tiles read them in
// place.
bool bridge_gaps(const Kernel& kernel, Tiling& tiling) {
  using Kind = Instruction::Kind;
  const auto is_pointwise = [](const Instruction& each) {
    return each.kind == Kind::Scatter ||
           ((each.kind == Kind::Load || each.kind == Kind::Compute) && each.result_buffer < 0);
  };
  if (tiling.row_length != 1 || !std::ranges::all_of(kernel.instructions, is_pointwise)) return false;
  const auto runs = tiling.accesses[kernel.instructions.back().access].runs;
  if (runs.size() != 2 || runs[0].stride != 1) return false;
  const Run row{runs[0].size, runs[1].stride};
  const auto is_uniform = [](const BoundAccess& access) {
    return access.runs.size() == 1 && access.runs[0].stride == 0;
  };
  const auto fits = [&](const BoundAccess& access) { return access.runs == runs || is_uniform(access); };
  if (row.stride < row.size || row.stride > row.size + row.size / 4 || row.stride > 4 * kTileSize ||
      !std::ranges::all_of(tiling.accesses, fits))
    return false;

  // Starting within the gap, at the edge of the grid, aligns the windows that are not shifted sideways.
  std::int64_t margin = row.stride - row.size;
  margin = std::min(margin, tiling.accesses[kernel.instructions.back().access].offset % row.stride);
  for (const BoundAccess& access : tiling.accesses) {
    if (!is_uniform(access)) margin = std::min(margin, access.offset);
  }
  tiling.margin = margin = std::max<std::int64_t>(margin, 0);
  tiling.count = margin + (runs[1].size - 1) * row.stride + row.size;
  for (BoundAccess& access : tiling.accesses) {
    const std::int64_t step = is_uniform(access) ? 0 : 1;
    access.offset -= step * margin;
    access.runs = {{tiling.count, step}};
  }
  tiling.tile_size =
      row.stride * std::max<std::int64_t>(1, 2 * kTileSize / row.stride);  // it needs few slots
  tiling.bridged_rows = row;
  return true;
}

bool has_symbols(const Access& access) {
  const auto is_symbolic = [](const auto& run) {
    return !run.size.is_constant() || !run.stride.is_constant();
  };
  return !access.offset.is_constant() || std::ranges::any_of(access.runs, is_symbolic);
}

}  // namespace

void tile(const Kernel& kernel, SymbolValues symbols, Tiling& tiling) {
  constexpr std::int64_t kLine = 64;
  const BasicGeometry<Size>& geometry = kernel.geometry;
  tiling.count = geometry.count.at(symbols);
  tiling.row_length = geometry.row_length.at(symbols);
  tiling.columns = geometry.columns.at(symbols);
  tiling.accesses.clear();
  for (const Access& access : geometry.accesses) tiling.accesses.push_back(bind(access, symbols));
  tiling.bridged_rows.reset();
  if (kernel.instructions.back().kind != Instruction::Kind::Scatter || !bridge_gaps(kernel, tiling))
    tiling.tile_size = choose_tile_size(tiling);
  tiling.slot_bytes = (tiling.tile_size * kernel.widest + kLine - 1) / kLine * kLine;
}

void settle_tiling(Kernel& kernel) {
  const BasicGeometry<Size>& geometry = kernel.geometry;
  if (geometry.count.is_constant() && geometry.row_length.is_constant() && geometry.columns.is_constant() &&
      std::ranges::none_of(geometry.accesses, has_symbols)) {
    tile(kernel, {}, kernel.tiling.emplace());
  }
}

}  // namespace torchtrace::kernels
