// A fused kernel: a short program of precompiled loops, run on one cache-sized tile after another.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "targets/cpu/access.h"
#include "targets/cpu/loops.h"

namespace torchtrace::kernels {

// A buffer that is read or written in order.
struct Stream {
  int buffer = -1;
  std::int8_t width = 0;
  int access = -1;  // if it doesn't start at its first element
};

// Values are numbered. The first are slots, each with room for a tile, and the rest are the constants.
struct Instruction {
  enum class Kind : std::uint8_t {
    Load,     // from memory, in place if the tile is contiguous there
    Gather,   // from memory, always as a copy
    Compute,  // a pointwise operation
    Reduce,
    Spread,   // repeats each row's value along the row
    Scatter,  // to memory
    Iota,
    Take,  // from memory, at the offsets in another buffer
  };
  Kind kind = Kind::Compute;
  bool is_per_row = false;      // it has one element for each row
  bool may_be_uniform = false;  // whatever uses the result can take one element for the whole tile
  std::int8_t width = 0;        // of the result's elements, in bytes
  std::int8_t operand_count = 0;
  int result = -1;
  int result_buffer = -1;  // if set, the result is written there instead of in its slot
  std::array<int, 3> operands{};
  Loop loop = nullptr;
  int source_buffer = -1;   // of Load, Gather and Take
  int access = -1;          // of all but Compute and Reduce
  int offsets_buffer = -1;  // of Take. Its access is the one after the table's.
  Stream prefetched{};
};

template <typename Number>
struct BasicGeometry {
  Number count = 0;       // of elements
  Number row_length = 1;  // of the reductions, if there are any
  // If above 1, the reduction runs down the columns of matrices this wide. It is the last instruction, and
  // its loop is the pointwise one that combines two lines.
  Number columns = 1;
  std::vector<BasicAccess<Number>> accesses{};
};

// A kernel's geometry on one call.
struct Tiling : BasicGeometry<std::int64_t> {
  std::int64_t tile_size = 0;
  std::int64_t slot_bytes = 0;
  // If set, tiles run on through the gaps between rows, and only the rows themselves are stored: `size`
  // elements out of each `stride`.
  std::optional<Run> bridged_rows{};
  std::int64_t margin = 0;  // the part of the gap that comes before each of those rows
};

struct Kernel {
  BasicGeometry<Size> geometry;
  std::optional<Tiling> tiling{};  // if the geometry has no symbols
  bool adds_columns = false;       // rather than taking their extremes
  bool is_cascaded = true;         // partial results down columns move up a level, as in PyTorch's sum
  int slot_count = 0;
  std::int64_t widest = 1;  // of the slots' elements, in bytes
  std::vector<std::uint64_t> constants{};
  std::vector<Instruction> instructions{};
  std::string name{};  // for the profiler
};

// Fills in the tiling, if it is the same on every call.
void settle_tiling(Kernel& kernel);

// Uses PyTorch's threads if there is enough work. Any number of calls may run at once.
void run(const Kernel& kernel, SymbolValues symbols, void* const* buffers);

}  // namespace torchtrace::kernels
