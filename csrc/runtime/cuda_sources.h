// The kernels that a plan would compile, which needs no GPU.
#pragma once

#include <string>
#include <vector>

namespace torchtrace {

// For a function of the IR, as text, whose tensors are on a GPU.
std::vector<std::string> cuda_sources(const std::string& text);

}  // namespace torchtrace
