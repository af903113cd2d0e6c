// Cuts a tape into the segments that autograd gets when the stretch ends.
#pragma once

#include <functional>

#include "lower/tape.h"

namespace torchtrace {

// Adds a Record to the stretch for each. `is_live` says whether a value is used after the stretch.
void record_segments(Tape& tape, const std::function<bool(ir::ValueId)>& is_live);

}  // namespace torchtrace
