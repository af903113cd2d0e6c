// Sizes as LibTorch's c10::SymInt, so that its own code computes with them and reports what it compares.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/SymInt.h>

#include <span>

#include "sizes/size.h"

namespace torchtrace {

c10::SymInt to_symint(const Size& size);
std::vector<c10::SymInt> to_symints(std::span<const Size> sizes);

// These throw for a symbol that is not ours.
Size to_size(const c10::SymInt& number);
Sizes to_sizes(c10::SymIntArrayRef numbers);

// Of an operator's argument that is an int, or a list of them.
inline Size size_in(const c10::IValue& value) { return to_size(value.toSymInt()); }
Sizes sizes_in(const c10::IValue& list);

}  // namespace torchtrace
