#include "targets/cpu/kernel.h"

#include <ATen/Parallel.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "targets/cpu/parallel.h"
#include "targets/cpu/scratch.h"
#include "targets/cpu/tiling.h"

namespace torchtrace::kernels {
namespace {

using Kind = Instruction::Kind;

// Below this many elements PyTorch uses one thread. A sum has to be cut as PyTorch cuts it to round alike.
constexpr std::int64_t kGrain = 32768;

std::int64_t divide_up(std::int64_t count, std::int64_t size) { return (count + size - 1) / size; }

// One thread's run of a kernel.
class Worker {
 public:
  Worker(const Kernel& kernel, const Tiling& tiling, void* const* buffers)
      : kernel_(kernel), tiling_(tiling), buffers_(buffers) {
    thread_local Scratch scratch;
    const std::size_t slots_bytes =
        (kernel.slot_count + (tiling.columns > 1 ? kColumnLevels : 0)) * tiling.slot_bytes;
    slots_ = scratch.at_least(slots_bytes + (kernel.slot_count + kernel.constants.size()) * sizeof(Value));
    values_ = reinterpret_cast<Value*>(slots_ + slots_bytes);
    Value* constant = std::fill_n(values_, kernel.slot_count, Value{});
    for (const std::uint64_t& bits : kernel.constants) *constant++ = {&bits, true};
  }

  void run_whole_rows(std::int64_t begin, std::int64_t end) {
    for (std::int64_t first = begin; first < end; first += tiling_.tile_size) {
      const std::int64_t count = std::min(tiling_.tile_size, end - first);
      const Range ranges[] = {{first, count}, {first / tiling_.row_length, count / tiling_.row_length}};
      for (const Instruction& instruction : kernel_.instructions)
        execute(instruction, ranges[instruction.is_per_row], count);
    }
  }

  // The last instruction is the only reduction.
  void run_part_of_row(std::int64_t begin, std::int64_t end, void* result) {
    const Instruction& reduction = kernel_.instructions.back();
    Carry carry{};
    for (std::int64_t first = begin; first < end; first += tiling_.tile_size) {
      const std::int64_t count = std::min(tiling_.tile_size, end - first);
      const void* const terms = terms_of_reduction({first, count});
      reduction.loop({.result = first + count == end ? result : nullptr,
                      .operands = {terms},
                      .count = count,
                      .row_length = end - begin,
                      .carry = &carry});
    }
  }

  // Reduces `width` columns, the first of which starts at the element `top`. Sums are added in PyTorch's
  // order: a partial result moves up a level once it has taken 16 others.
  void run_columns(std::int64_t top, std::int64_t width, void* result) {
    const Instruction& reduction = kernel_.instructions.back();
    std::array<std::int64_t, kColumnLevels> taken{};
    const auto partial = [&](int level) {
      return slots_ + (kernel_.slot_count + level) * tiling_.slot_bytes;
    };
    const auto take = [&](int level, const void* line) {
      if (taken[level]++ == 0)
        return static_cast<void>(std::memcpy(partial(level), line, width * reduction.width));
      reduction.loop(
          {.result = partial(level), .operands = {partial(level), line}, .count = width, .upcoming = slots_});
    };
    const auto move_up = [&](int level) {
      if (std::exchange(taken[level], 0) > 0) take(level + 1, partial(level));
    };

    if (kernel_.adds_columns) {  // from 0.0, so that a column of -0.0 gives that
      std::memset(partial(kColumnLevels - 1), 0, width * reduction.width);
      taken.back() = 1;
    }
    const std::int64_t lines_per_tile = width == tiling_.columns ? tiling_.tile_size / width : 1;
    for (std::int64_t line = 0; line < tiling_.row_length; line += lines_per_tile) {
      const std::int64_t lines = std::min(lines_per_tile, tiling_.row_length - line);
      const auto* terms =
          static_cast<const std::byte*>(terms_of_reduction({top + line * tiling_.columns, lines * width}));
      for (std::int64_t i = 0; i < lines; ++i) {
        take(0, terms + i * width * reduction.width);
        for (int level = 0; kernel_.is_cascaded && level + 1 < kColumnLevels && taken[level] == 16; ++level)
          move_up(level);
      }
    }
    for (int level = 0; level + 1 < kColumnLevels; ++level) move_up(level);
    std::memcpy(result, partial(kColumnLevels - 1), width * reduction.width);
  }

 private:
  static constexpr int kColumnLevels = 4;

  struct Value {
    const void* data;
    bool is_uniform;
  };

  struct Range {
    std::int64_t first;
    std::int64_t count;
  };

  // Runs all but the last instruction.
  const void* terms_of_reduction(Range range) {
    const Instruction& reduction = kernel_.instructions.back();
    for (const Instruction* next = kernel_.instructions.data(); next != &reduction; ++next)
      execute(*next, range, range.count);
    return values_[reduction.operands[0]].data;
  }

  std::byte* element(int buffer, std::int64_t offset, const Instruction& instruction) const {
    return static_cast<std::byte*>(buffers_[buffer]) + offset * instruction.width;
  }

  [[gnu::always_inline]] void execute(const Instruction& instruction, Range range, std::int64_t tile_count) {
    if (instruction.kind == Kind::Load && load_in_place(instruction, range)) return;
    Tile tile;
    tile.count = range.count;
    tile.result = instruction.result_buffer >= 0
                      ? element(instruction.result_buffer, range.first, instruction)
                      : slots_ + instruction.result * tiling_.slot_bytes;
    for (std::size_t i = 0; i < tile.operands.size(); ++i) {
      const Value& operand = values_[instruction.operands[i]];
      tile.operands[i] = operand.data;
      tile.is_uniform[i] = operand.is_uniform;
    }
    bool is_uniform = false;
    switch (instruction.kind) {
      case Kind::Compute:
        tile.upcoming =
            instruction.prefetched.buffer >= 0 ? next_tile(instruction.prefetched, range) : slots_;
        break;
      case Kind::Load:
      case Kind::Gather:
        tile.operands[0] =
            element(instruction.source_buffer, walk(instruction, range.first, tile), instruction);
        break;
      case Kind::Scatter:
        if (tiling_.bridged_rows) return store_rows(instruction, range, tile.operands[0]);
        tile.result = element(instruction.result_buffer, walk(instruction, range.first, tile), instruction);
        break;
      case Kind::Spread:
        walk(instruction, 0, tile);
        is_uniform = instruction.may_be_uniform && range.count == tiling_.row_length;
        if (is_uniform) tile.count = 1;
        break;
      case Kind::Iota: tile.offset = walk(instruction, range.first, tile); break;
      case Kind::Take: aim_at_rows(instruction, range.first, tile); break;
      case Kind::Reduce:
        tile.count = tile_count;
        tile.row_length = tiling_.row_length;
        tile.carry = nullptr;
        break;
    }
    instruction.loop(tile);
    values_[instruction.result] = {tile.result, is_uniform};
  }

  // It may lie beyond the buffer, which does a prefetch no harm.
  const void* next_tile(const Stream& stream, Range range) const {
    const std::int64_t skipped =
        ((stream.access >= 0 ? tiling_.accesses[stream.access].offset : 0) + range.first + range.count) *
        stream.width;
    return reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(buffers_[stream.buffer]) + skipped);
  }

  // Returns the offset that the walk starts from.
  std::int64_t walk(const Instruction& instruction, std::int64_t first, Tile& tile) const {
    static constexpr Run kOneElement{1, 1};
    const BoundAccess& access = tiling_.accesses[instruction.access];
    tile.runs = access.runs.empty() ? &kOneElement : access.runs.data();
    tile.run_count = std::max<int>(access.runs.size(), 1);
    tile.first = first;
    return access.offset;
  }

  void store_rows(const Instruction& instruction, Range range, const void* values) const {
    const Run row = *tiling_.bridged_rows;
    std::byte* const target = element(instruction.result_buffer,
                                      tiling_.accesses[instruction.access].offset + range.first, instruction);
    for (std::int64_t done = tiling_.margin * instruction.width; done < range.count * instruction.width;
         done += row.stride * instruction.width)
      std::memcpy(target + done, static_cast<const std::byte*>(values) + done, row.size * instruction.width);
  }

  void aim_at_rows(const Instruction& instruction, std::int64_t first, Tile& tile) const {
    const BoundAccess& table = tiling_.accesses[instruction.access];
    const BoundAccess& offsets = tiling_.accesses[instruction.access + 1];
    tile.operands = {buffers_[instruction.source_buffer], buffers_[instruction.offsets_buffer]};
    tile.first = first;
    tile.row_length = !offsets.runs.empty() && offsets.runs[0].stride == 0 ? offsets.runs[0].size : 1;
    tile.offset = (table.runs.empty() ? 1 : table.runs[0].size) - tile.row_length;
  }

  bool load_in_place(const Instruction& instruction, Range range) {
    const BoundAccess& access = tiling_.accesses[instruction.access];
    const Run inner = access.runs.empty() ? Run{1, 1} : access.runs[0];
    const bool is_uniform = inner.stride == 0 && instruction.may_be_uniform;
    if (inner.stride != 1 && !is_uniform) return false;
    if (access.runs.size() > 1 && range.first % inner.size + range.count > inner.size) return false;
    values_[instruction.result] = {
        element(instruction.source_buffer, offset_of(access, range.first), instruction), is_uniform};
    return true;
  }

  const Kernel& kernel_;
  const Tiling& tiling_;
  void* const* buffers_;
  std::byte* slots_;
  Value* values_;
};

// Each thread reduces a part, and the same loop reduces their results.
void run_one_long_row(const Kernel& kernel, const Tiling& tiling, void* const* buffers) {
  const Instruction& reduction = kernel.instructions.back();
  const std::int64_t threads = at::get_num_threads();
  const std::int64_t part_size = divide_up(tiling.count, std::min(threads, divide_up(tiling.count, kGrain)));
  const std::int64_t parts = divide_up(tiling.count, part_size);
  c10::SmallVector<std::uint64_t, 16> room(parts);
  auto* const partials = reinterpret_cast<std::byte*>(room.data());
  parallel_for(parts, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t part = begin; part < end; ++part) {
      Worker(kernel, tiling, buffers)
          .run_part_of_row(part * part_size, std::min((part + 1) * part_size, tiling.count),
                           partials + part * reduction.width);
    }
  });
  reduction.loop({.result = buffers[reduction.result_buffer],
                  .operands = {partials},
                  .count = parts,
                  .row_length = parts});
}

void run_long_rows(const Kernel& kernel, const Tiling& tiling, void* const* buffers) {
  const Instruction& reduction = kernel.instructions.back();
  auto* const results = static_cast<std::byte*>(buffers[reduction.result_buffer]);
  const std::int64_t length = tiling.row_length;
  parallel_for(tiling.count / length, divide_up(kGrain, length), [&](std::int64_t begin, std::int64_t end) {
    Worker worker(kernel, tiling, buffers);
    for (std::int64_t row = begin; row < end; ++row)
      worker.run_part_of_row(row * length, (row + 1) * length, results + row * reduction.width);
  });
}

// Each matrix is cut into strips, no wider than a tile and enough for all threads.
void run_down_columns(const Kernel& kernel, const Tiling& tiling, void* const* buffers) {
  const Instruction& reduction = kernel.instructions.back();
  const std::int64_t matrices = tiling.count / (tiling.row_length * tiling.columns);
  const std::int64_t wanted = tiling.count < 2 * kGrain ? 1 : divide_up(at::get_num_threads(), matrices);
  const std::int64_t width = std::min(
      {tiling.tile_size, tiling.columns, std::max<std::int64_t>(divide_up(tiling.columns, wanted), 256)});
  const std::int64_t strips = divide_up(tiling.columns, width);
  parallel_for(matrices * strips, divide_up(kGrain, width * tiling.row_length),
               [&](std::int64_t begin, std::int64_t end) {
                 Worker worker(kernel, tiling, buffers);
                 for (std::int64_t strip = begin; strip < end; ++strip) {
                   const std::int64_t left = strip % strips * width;
                   const std::int64_t earlier = strip / strips * tiling.columns;
                   worker.run_columns(earlier * tiling.row_length + left,
                                      std::min(width, tiling.columns - left),
                                      static_cast<std::byte*>(buffers[reduction.result_buffer]) +
                                          (earlier + left) * reduction.width);
                 }
               });
}

}  // namespace

void run(const Kernel& kernel, SymbolValues symbols, void* const* buffers) {
  thread_local Tiling for_this_call;
  if (!kernel.tiling) tile(kernel, symbols, for_this_call);
  const Tiling& tiling = kernel.tiling ? *kernel.tiling : for_this_call;

  std::optional<at::RecordFunction> profiled;
  if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION))
    profiled.emplace(std::move(*callbacks)).before(std::string_view(kernel.name));

  if (tiling.columns > 1) return run_down_columns(kernel, tiling, buffers);
  if (tiling.row_length > kLongestWholeRow)
    return tiling.row_length == tiling.count ? run_one_long_row(kernel, tiling, buffers)
                                             : run_long_rows(kernel, tiling, buffers);
  if (tiling.count <= tiling.tile_size)
    return Worker(kernel, tiling, buffers).run_whole_rows(0, tiling.count);
  // A long program repays the threads sooner.
  const std::int64_t grain = kGrain / std::clamp<std::int64_t>(std::ssize(kernel.instructions) / 4, 1, 8);
  const std::int64_t size = tiling.tile_size;
  parallel_for(
      divide_up(tiling.count, size), divide_up(grain, size), [&](std::int64_t begin, std::int64_t end) {
        Worker(kernel, tiling, buffers).run_whole_rows(begin * size, std::min(end * size, tiling.count));
      });
}

}  // namespace torchtrace::kernels
