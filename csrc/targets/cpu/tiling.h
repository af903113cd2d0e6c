// How a kernel's elements are cut into tiles.
#pragma once

#include "targets/cpu/kernel.h"

namespace torchtrace::kernels {

// For these values of the symbols. It reuses the memory that `tiling` has.
void tile(const Kernel& kernel, SymbolValues symbols, Tiling& tiling);

}  // namespace torchtrace::kernels
