// Keeps the feature maps between convolutions in the layout that a GPU's tensor cores need. In eager's,
// cuDNN transposes each of them on the way in and on the way out.
#pragma once

#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "ir/function.h"

namespace torchtrace::fusion {

using Layouts = std::unordered_map<ir::ValueId, std::shared_ptr<const TensorMeta>>;

// For the temporaries of the stretch that gain from it. None of them escapes or has a view.
Layouts choose_channels_last(const ir::Function& function, std::span<const ir::Instruction> stretch,
                             const std::vector<bool>& escapes);

}  // namespace torchtrace::fusion
