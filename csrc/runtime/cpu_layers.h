// Finds the library calls that targets/cpu/layers.h can do.
#pragma once

#include <c10/util/FunctionRef.h>

#include <functional>

#include "fusion/dataflow.h"

namespace torchtrace {

// Makes the call's results, each where `place_result` says. False if the library is to do the call after all.
// `buffers` has the address of each.
using CpuLayer = std::function<bool(SymbolValues symbols, void* const* buffers,
                                    c10::function_ref<void*(int position)> place_result)>;

// Empty if there is none. `is_alone` says that only the call's first result is needed. It may assume
// conditions.
CpuLayer as_cpu_layer(const fusion::LibraryCall& call, const std::vector<fusion::Buffer>& buffers,
                      bool is_alone);

}  // namespace torchtrace
