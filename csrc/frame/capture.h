// Traces a site as far as its frames can be rewritten, and rewrites them.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "frame/stubs.h"
#include "rewrite/rewrite.h"

namespace torchtrace {

struct Captured {
  Traced traced;
  std::optional<Break> ending;  // nothing if the trace got to the end of the frames
  Exit exit;
  Ref compiled;  // the stub of the graph, which is still to be compiled; null without tensor operations
  Entry entry;   // all but its guards and its record
  std::vector<SourceId> wanted;  // what the entry's function takes
  std::unique_ptr<Outline> outline;
};

// The result refers to `settings`, which gain the counters that are found to vary. Nothing is rewritten if it
// ends at a limit, or at a break that the session does not allow.
Captured capture(Session& session, Site& site, std::span<PyObject* const> arguments, TraceSettings& settings);

// Nothing can be added to them after this.
std::shared_ptr<const GuardSet> finished_guards(Captured& captured);

}  // namespace torchtrace
