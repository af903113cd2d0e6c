// Whether a site is compiled again, and how general its next graph may be.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "frame/diagnostics.h"

namespace torchtrace {

// As torchtrace.config has them now.
Limits read_limits();

// How this call differs from the nearest of the site's entries that `is_comparable` admits. The site learns
// from all of them which numbers vary, and loses those that no call can match any more.
std::vector<Difference> learn_from_miss(Site& site, std::span<PyObject* const> arguments,
                                        const std::function<bool(const Entry&)>& is_comparable);

TraceSettings settings_for(const Session& session, const Site& site, PyObject* options);

// Closes a site that has been compiled often enough. `nearest` is for the message.
void close_if_exhausted(const Session& session, Site& site, const Limits& limits,
                        std::span<const Difference> nearest);

// A backend has failed on the graph of this trace. If there is a plainer one, the site is set to ask for it,
// and the result is the cause to record. Otherwise it is empty.
std::vector<Difference> retreat_from(const Session& session, Site& site, const Trace& trace,
                                     const std::string& failure);

// Stops compiling for the site and says why; under nopython, throws.
void give_up(const Session& session, Site& site, const Break& at);

}  // namespace torchtrace
