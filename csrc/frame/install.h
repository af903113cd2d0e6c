// Puts what was captured into the cache, and tells the world.
#pragma once

#include <string>

#include "frame/capture.h"

namespace torchtrace {

// Throws what a stub callback raises, once the entry is in place.
void install(Session& session, Site& site, Captured& captured, TraceRecord record,
             const std::string& function_name);

}  // namespace torchtrace
