// From a cache miss to a cache entry.
#pragma once

#include <span>

#include "frame/diagnostics.h"

namespace torchtrace {

// As torchtrace.config has them now.
Limits read_limits();

// Traces the site, has the graph compiled, rewrites the code and adds the entry. It may close the site
// instead. Throws what the user must see: GraphBreakError, BackendError, a stub callback's exception.
void compile(Session& session, Site& site, std::span<PyObject* const> arguments);

// Stops compiling for the site and says why; under nopython, throws.
void give_up(const Session& session, Site& site, const Break& at);

}  // namespace torchtrace
