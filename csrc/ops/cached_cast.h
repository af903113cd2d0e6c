// Autocast casts each weight once, and uses that cast for the rest of its region however the weight changes.
#pragma once

#include "ops/operators.h"

namespace torchtrace {

// (weight, dtype, has_grad_mode) -> the cast that is in autocast's cache, or is put there, without its
// history.
// It is undefined if it should have one and has none: some releases of PyTorch cache what `no_grad` has cast.
const c10::OperatorHandle& cached_cast();

inline constexpr const char* kCachedCast = "torchtrace::cached_cast";

}  // namespace torchtrace
