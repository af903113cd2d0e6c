// Whether writing to some tensors could change others.
#pragma once

#include <span>

#include "python/ref.h"

namespace torchtrace {

// Whether the storage of an input at one of the `written` positions has memory in common with that of any
// other input. Inputs that are not tensors are ignored.
bool writes_to_shared_memory(std::span<PyObject* const> inputs, std::span<const std::size_t> written);

}  // namespace torchtrace
