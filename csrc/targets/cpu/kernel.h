// A fused kernel: a short program of precompiled loops, run on one cache-sized tile after another.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "targets/cpu/access.h"
#include "targets/cpu/loops.h"

namespace torchtrace::kernels {

// Longer rows are reduced in pieces, so the reduction ends its kernel.
constexpr std::int64_t kLongestWholeRow = 8192;

// A buffer that is read or written from `offset` on, in order.
struct Stream {
  int buffer = -1;
  std::int8_t width = 0;
  std::int64_t offset = 0;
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
  int source_buffer = -1;  // of Load and Gather
  int access = -1;         // of those, and of Spread and Scatter
  Stream prefetched{};
};

struct Kernel {
  std::int64_t count = 0;       // of elements
  std::int64_t row_length = 1;  // of the reductions, if there are any
  // If above 1, the reduction runs down the columns of matrices this wide. It is the last instruction, and
  // its loop is the pointwise one that combines two lines.
  std::int64_t columns = 1;
  bool adds_columns = false;  // rather than taking their extremes
  bool is_cascaded = true;    // partial results down columns move up a level, as in PyTorch's sum
  std::int64_t tile_size = 0;
  std::int64_t slot_bytes = 0;
  int slot_count = 0;
  std::vector<std::uint64_t> constants{};
  std::vector<Access> accesses{};
  std::vector<Instruction> instructions{};
  std::string name{};  // for the profiler
};

// Uses PyTorch's threads if there is enough work. Any number of calls may run at once.
void run(const Kernel& kernel, void* const* buffers);

}  // namespace torchtrace::kernels
