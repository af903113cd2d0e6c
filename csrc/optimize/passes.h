// Transformations of the ATen IR. Each keeps what the function does.
#pragma once

#include "ir/function.h"

namespace torchtrace::ir {

// Within a stretch, an instruction that repeats an earlier one gives way to it.
void share_repeats(Function& function);

// Drops the instructions that do nothing but define values which nobody needs.
void eliminate_dead_code(Function& function);

// All of them, with the function verified before and after each.
void optimize(Function& function);

}  // namespace torchtrace::ir
