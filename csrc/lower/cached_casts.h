// The casts of weights that autocast keeps. The tape differentiates one as a plain cast, but its values have
// to come from autocast's cache, so it is made before its stretch starts.
#pragma once

#include "ir/function.h"

namespace torchtrace {

bool has_cached_cast(const ir::Function& recording);

// Whether the stretch that ends the function, whose values start at `first`, has left each weight as it was.
bool has_left_weights_alone(const ir::Function& function, ir::ValueId first);

void hoist_cached_casts(ir::Function& function);

}  // namespace torchtrace
