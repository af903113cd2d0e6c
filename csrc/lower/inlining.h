// Appends what the probe recorded for one call to a function.
#pragma once

#include <optional>
#include <span>

#include "lower/lower.h"

namespace torchtrace {

// Returns the values of the recording's outputs.
ir::ValueIds inline_call(ir::Function& function, const ir::Function& recording,
                         std::span<const ir::ValueId> operands, NodeId node);

// The one device of all its tensors, if a stretch can run there.
std::optional<c10::Device> device_for_stretch(const ir::Function& recording);

// Whether a recording of kernels would suit any stretch, and writes to none of its inputs.
bool can_stand_alone(const ir::Function& recording);

// As inline_call, for a recording of kernels which continues the stretch whose values start at `first`.
// Nothing, with the function unchanged, if the call needs real tensors.
std::optional<ir::ValueIds> inline_into_stretch(ir::Function& function, const ir::Function& recording,
                                                std::span<const ir::ValueId> operands, NodeId node,
                                                ir::ValueId first, Stores stores);

}  // namespace torchtrace
