// Loops that move elements between a dense tile and strided memory.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/loops.h"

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

// Calls visit(position in the tile, offset in memory, count) for each piece of an innermost run.
template <typename Visit>
[[gnu::always_inline]] inline void for_each_piece(const Tile& tile, Visit visit) {
  const Run inner = tile.runs[0];
  const Run outer = tile.run_count > 1 ? tile.runs[1] : Run{1, 0};
  const std::int64_t count = tile.count;
  for (std::int64_t position = 0; position < count;) {
    std::int64_t rest = (tile.first + position) / inner.size;
    const std::int64_t skipped = (tile.first + position) % inner.size;
    std::int64_t runs_left = outer.size - rest % outer.size;
    std::int64_t offset = 0;
    for (int dim = 1; dim < tile.run_count && rest > 0; ++dim) {
      offset += rest % tile.runs[dim].size * tile.runs[dim].stride;
      rest /= tile.runs[dim].size;
    }
    for (std::int64_t start = skipped; runs_left > 0 && position < count; --runs_left, start = 0) {
      const std::int64_t length = std::min(inner.size - start, count - position);
      visit(position, offset + start * inner.stride, length);
      position += length;
      offset += outer.stride;
    }
  }
}

template <typename T>
void gather(const Tile& tile) {
  T* const dense = static_cast<T*>(tile.result);
  const T* const memory = static_cast<const T*>(tile.operands[0]);
  const std::int64_t stride = tile.runs[0].stride;
  if (stride == 1) {
    for_each_piece(tile, [&](std::int64_t position, std::int64_t offset, std::int64_t length) {
      copy_bytes(dense + position, memory + offset, length * sizeof(T), 1);
    });
  } else if (stride == 0) {
    for_each_piece(tile, [&](std::int64_t position, std::int64_t offset, std::int64_t length) {
      alignas(64) T block[64 / sizeof(T)];
      const T value = memory[offset];
      for (T& element : block) element = value;
      copy_bytes(dense + position, block, length * sizeof(T), 0);
    });
  } else {
    for_each_piece(tile, [&](std::int64_t position, std::int64_t offset, std::int64_t length) {
      for (std::int64_t i = 0; i < length; ++i) dense[position + i] = memory[offset + i * stride];
    });
  }
}

template <typename T>
void scatter(const Tile& tile) {
  T* const memory = static_cast<T*>(tile.result);
  const T* const dense = static_cast<const T*>(tile.operands[0]);
  const std::int64_t stride = tile.runs[0].stride;
  for_each_piece(tile, [&](std::int64_t position, std::int64_t offset, std::int64_t length) {
    if (stride == 1) return copy_bytes(memory + offset, dense + position, length * sizeof(T), 1);
    for (std::int64_t i = 0; i < length; ++i) memory[offset + i * stride] = dense[position + i];
  });
}

}  // namespace torchtrace::kernels::CPU_CAPABILITY
