// The order in which a kernel visits the elements of a buffer.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>

#include "targets/cpu/loops.h"

namespace torchtrace::kernels {

// Maps an index, counted from 0, to an offset in elements. Neighbouring runs are merged where they can be, so
// that two accesses which visit the same elements in the same order are equal.
struct Access {
  std::int64_t offset = 0;
  c10::SmallVector<Run, 3> runs{};  // innermost first; none for a single element

  static Access dense(std::int64_t count) { return Access().add_outer({count, 1}); }

  Access& add_outer(Run run) {
    if (run.size == 1) return *this;
    if (!runs.empty() && runs.back().size * runs.back().stride == run.stride) {
      runs.back().size *= run.size;
    } else {
      runs.push_back(run);
    }
    return *this;
  }

  // Visits each element `times` times in a row.
  Access repeated(std::int64_t times) const {
    Access result{offset};
    result.add_outer({times, 0});
    for (const Run& run : runs) result.add_outer(run);
    return result;
  }

  bool is_contiguous() const { return runs.empty() || (runs.size() == 1 && runs[0].stride == 1); }

  std::int64_t offset_of(std::int64_t index) const {
    std::int64_t result = offset;
    for (const Run& run : runs) {
      if (index < run.size) return result + index * run.stride;
      result += index % run.size * run.stride;
      index /= run.size;
    }
    return result;
  }

  bool operator==(const Access&) const = default;
};

}  // namespace torchtrace::kernels
