// Checks what passes and plans take for granted.
#pragma once

#include "ir/function.h"

namespace torchtrace::ir {

// Throws std::logic_error, naming the first instruction that breaks a rule.
void verify(const Function& function);

}  // namespace torchtrace::ir
