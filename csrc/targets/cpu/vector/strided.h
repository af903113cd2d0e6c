// Loops that move elements between a dense tile and strided memory.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "targets/cpu/loops.h"

namespace torchtrace::kernels::CPU_CAPABILITY {

// In whole vectors and then in halves of what is left, since runs are often too short to repay a call of
// memcpy. With a step of 0, `from` is one block of equal elements.
template <std::int64_t kBytes = 64>
[[gnu::always_inline]] inline void copy_bytes(void* to, const void* from, std::int64_t bytes, int step) {
  auto* const target = static_cast<std::byte*>(to);
  const auto* const source = static_cast<const std::byte*>(from);
  std::int64_t done = 0;
  if constexpr (kBytes == 64) {
    for (; done + kBytes <= bytes; done += kBytes) std::memcpy(target + done, source + done * step, kBytes);
    if (done == bytes) return;
  } else if ((bytes & kBytes) != 0) {
    std::memcpy(target, source, kBytes);
    done = kBytes;
  }
  if constexpr (kBytes > 1) copy_bytes<kBytes / 2>(target + done, source + done * step, bytes - done, step);
}

// Calls visit(position in the tile, offset in memory, length, count) for `count` consecutive innermost runs,
// which are whole unless there is just one.
template <typename Visit>
[[gnu::always_inline]] inline void for_each_block(const Tile& tile, Visit visit) {
  const Run inner = tile.runs[0];
  for (std::int64_t position = 0; position < tile.count;) {
    const std::int64_t left = tile.count - position;
    const std::int64_t skipped = (tile.first + position) % inner.size;
    std::int64_t rest = (tile.first + position) / inner.size;
    const bool is_whole = skipped == 0 && left >= inner.size && tile.run_count > 1;
    const std::int64_t length = std::min(inner.size - skipped, left);
    const std::int64_t count =
        is_whole ? std::min(left / inner.size, tile.runs[1].size - rest % tile.runs[1].size) : 1;
    std::int64_t offset = skipped * inner.stride;
    for (int dim = 1; dim < tile.run_count && rest > 0; ++dim) {
      offset += rest % tile.runs[dim].size * tile.runs[dim].stride;
      rest /= tile.runs[dim].size;
    }
    visit(position, offset, length, count);
    position += length * count;
  }
}

// How far apart the elements of a run are, and the runs.
struct Steps {
  std::int64_t inner;
  std::int64_t outer;
};

template <typename T>
void copy_block(T* __restrict to, Steps to_steps, const T* __restrict from, Steps from_steps,
                std::int64_t length, std::int64_t count) {
  const auto for_each_run = [&](auto copy) {
    for (std::int64_t run = 0; run < count; ++run)
      copy(to + run * to_steps.outer, from + run * from_steps.outer);
  };
  const auto copy_elements = [&](auto to_step, auto from_step) {
    for_each_run([&](T* target, const T* source) {
      for (std::int64_t i = 0; i < length; ++i) target[i * to_step] = source[i * from_step];
    });
  };
  // As types, so that the compiler vectorizes these cases.
  constexpr std::integral_constant<int, 1> kOne;
  constexpr std::integral_constant<int, 2> kTwo;

  if (length < 4 && count > length) {
    copy_block(to, {to_steps.outer, to_steps.inner}, from, {from_steps.outer, from_steps.inner}, count,
               length);
  } else if (to_steps.inner == 1 && from_steps.inner == 1) {
    for_each_run([&](T* target, const T* source) { copy_bytes(target, source, length * sizeof(T), 1); });
  } else if (to_steps.inner == 1 && from_steps.inner == 0) {
    for_each_run([&](T* target, const T* source) {
      alignas(64) T block[64 / sizeof(T)];
      for (T& element : block) element = *source;
      copy_bytes(target, block, length * sizeof(T), 0);
    });
  } else if (to_steps.inner == 1 && from_steps.inner == 2) {
    copy_elements(kOne, kTwo);
  } else {
    copy_elements(to_steps.inner, from_steps.inner);
  }
}

inline Steps strided_steps(const Tile& tile) {
  return {tile.runs[0].stride, tile.run_count > 1 ? tile.runs[1].stride : 0};
}

template <typename T>
void gather(const Tile& tile) {
  for_each_block(
      tile, [&](std::int64_t position, std::int64_t offset, std::int64_t length, std::int64_t count) {
        copy_block(static_cast<T*>(tile.result) + position, {1, length},
                   static_cast<const T*>(tile.operands[0]) + offset, strided_steps(tile), length, count);
      });
}

template <typename T>
void scatter(const Tile& tile) {
  for_each_block(tile,
                 [&](std::int64_t position, std::int64_t offset, std::int64_t length, std::int64_t count) {
                   copy_block(static_cast<T*>(tile.result) + offset, strided_steps(tile),
                              static_cast<const T*>(tile.operands[0]) + position, {1, length}, length, count);
                 });
}

inline void iota(const Tile& tile) {
  const Steps steps = strided_steps(tile);
  for_each_block(tile,
                 [&](std::int64_t position, std::int64_t offset, std::int64_t length, std::int64_t count) {
                   auto* result = static_cast<std::int64_t*>(tile.result) + position;
                   for (std::int64_t run = 0; run < count; ++run, result += length) {
                     for (std::int64_t i = 0; i < length; ++i)
                       result[i] = tile.offset + offset + run * steps.outer + i * steps.inner;
                   }
                 });
}

// The indices have been checked, but another thread could have changed them since.
template <typename T>
void take(const Tile& tile) {
  T* const result = static_cast<T*>(tile.result);
  const T* const table = static_cast<const T*>(tile.operands[0]);
  const auto* offset = static_cast<const std::int64_t*>(tile.operands[1]) + tile.first / tile.row_length;
  const auto next_row = [&] { return table + std::clamp<std::int64_t>(*offset++, 0, tile.offset); };
  if (tile.row_length == 1)
    return static_cast<void>(std::generate_n(result, tile.count, [&] { return *next_row(); }));
  for (std::int64_t done = 0, skipped = tile.first % tile.row_length; done < tile.count; skipped = 0) {
    const std::int64_t length = std::min(tile.row_length - skipped, tile.count - done);
    copy_bytes(result + done, next_row() + skipped, length * sizeof(T), 1);
    done += length;
  }
}

}  // namespace torchtrace::kernels::CPU_CAPABILITY
