// The order in which a kernel visits the elements of a buffer.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>

#include "sizes/size.h"
#include "targets/cpu/loops.h"

namespace torchtrace::kernels {

// Maps an index, counted from 0, to an offset in elements. Neighbouring runs are merged where they can be, so
// that two accesses which visit the same elements in the same order are equal.
template <typename Number>
struct BasicAccess {
  Number offset = 0;
  c10::SmallVector<BasicRun<Number>, 3> runs{};  // innermost first; none for a single element

  static BasicAccess dense(const Number& count) { return BasicAccess().add_outer({count, 1}); }

  BasicAccess& add_outer(const BasicRun<Number>& run) {
    if (run.size == 1) return *this;
    if (!runs.empty() && runs.back().size * runs.back().stride == run.stride) {
      runs.back().size *= run.size;
    } else {
      runs.push_back(run);
    }
    return *this;
  }

  // Visits each element `times` times in a row.
  BasicAccess repeated(const Number& times) const {
    BasicAccess result{offset};
    result.add_outer({times, 0});
    for (const auto& run : runs) result.add_outer(run);
    return result;
  }

  bool is_contiguous() const { return runs.empty() || (runs.size() == 1 && runs[0].stride == 1); }

  bool operator==(const BasicAccess&) const = default;
};

// Plans decide on symbols, and each call binds them.
using Access = BasicAccess<Size>;
using BoundAccess = BasicAccess<std::int64_t>;

inline BoundAccess bind(const Access& access, SymbolValues symbols) {
  BoundAccess bound{access.offset.at(symbols)};
  for (const auto& run : access.runs) bound.runs.push_back({run.size.at(symbols), run.stride.at(symbols)});
  return bound;
}

inline std::int64_t offset_of(const BoundAccess& access, std::int64_t index) {
  std::int64_t offset = access.offset;
  for (const Run& run : access.runs) {
    if (index < run.size) return offset + index * run.stride;
    offset += index % run.size * run.stride;
    index /= run.size;
  }
  return offset;
}

}  // namespace torchtrace::kernels
