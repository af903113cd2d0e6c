// From a cache miss to a cache entry.
#pragma once

#include <span>

#include "frame/session.h"

namespace torchtrace {

// Traces the site, has the graph compiled, rewrites the code and adds the entry. It may close the site
// instead. Throws what the user must see: GraphBreakError, BackendError, a stub callback's exception.
void compile(Session& session, Site& site, std::span<PyObject* const> arguments);

}  // namespace torchtrace
