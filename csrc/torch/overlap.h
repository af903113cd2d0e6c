// Whether writing to some tensors could change others.
#pragma once

#include <cstdint>
#include <span>

#include "python/ref.h"

namespace torchtrace {

struct ByteRange {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  bool is_written = false;

  static ByteRange from(const void* start, std::size_t bytes, bool is_written = false) {
    const auto begin = bytes > 0 ? reinterpret_cast<std::uintptr_t>(start) : 0;
    return {begin, begin + bytes, is_written};
  }
};

// Whether one that is written has a byte in common with another. It reorders them.
bool has_written_overlap(std::span<ByteRange> ranges);

// Whether the storage of an input at one of the `written` positions has memory in common with that of any
// other input. Inputs that are not tensors are ignored.
bool writes_to_shared_memory(std::span<PyObject* const> inputs, std::span<const std::size_t> written);

}  // namespace torchtrace
