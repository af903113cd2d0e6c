// On a GPU, a small kernel takes longer to launch than to run. So groups that follow each other, and that
// don't depend on each other, share a launch: as the parts of a concatenation do, or the updates of an
// optimizer.
#pragma once

#include "fusion/grouping.h"

namespace torchtrace::fusion {

// Such groups become the `companions` of the first of them.
std::vector<Work> share_launches(std::vector<Work> works, const std::vector<Buffer>& buffers);

}  // namespace torchtrace::fusion
