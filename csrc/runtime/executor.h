// The "native" backend: runs a graph from C++, as fused kernels and ATen operations.
#pragma once

#include <span>

#include "graph/graph.h"

namespace torchtrace {

struct NativeGraph {
  Ref callable;               // takes the graph's inputs and returns what its Output describes
  int operations = 0;         // the graph's calls
  int python_operations = 0;  // those that have no ATen form and call back into Python
};

// Plans for inputs like the examples under the current modes, and neither runs on nor keeps the examples.
// `owner` is the GraphModule that GetAttr and CallModule nodes refer to, or null.
// With `guarded`, the caller promises the examples' metadata and modes on every call; otherwise the callable
// checks them and plans again for others.
NativeGraph compile_native(const Graph& graph, PyObject* owner, std::span<PyObject* const> examples,
                           bool guarded);

}  // namespace torchtrace
