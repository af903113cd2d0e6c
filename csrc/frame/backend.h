// Hands a traced graph to the backend.
#pragma once

#include <string>

#include "frame/capture.h"

namespace torchtrace {

// Moves the graph into its stub, names that, and gives it its callable. The graph counts as part of the
// function with `own_code`. Returns a remark for the log, which may be empty.
std::string compile_graph(Session& session, const Site& site, Captured& captured, PyObject* own_code);

bool is_dumping();

}  // namespace torchtrace
