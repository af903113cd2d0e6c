// Reads the text form of the IR, which printer.h describes.
#pragma once

#include <string_view>

#include "graph/graph.h"
#include "text/scanner.h"

namespace torchtrace {

// Statements end with a semicolon or a newline, and are numbered consecutively. A name is looked up in the
// dict `names`, in torch, in builtins and as a module, in that order. Strides may be left out of metadata,
// for a contiguous tensor, and the device for the CPU. The graph is not verified, so that tests can write bad
// ones. The text is trusted like source code: `torch.Size([3])` is a constant made by that call.
Graph parse_graph(std::string_view text, PyObject* names = nullptr);

}  // namespace torchtrace
