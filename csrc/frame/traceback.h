// A graph runs in no Python frame, so the traceback of its failure is given entries for the user's lines.
#pragma once

#include <span>

#include "graph/graph.h"

namespace torchtrace {

// Adds an entry outside those that the error has so far.
void add_to_traceback(const PythonError& error, const std::string& function, PyObject* filename, int line);

// Adds the user's stack at the operation that raised, if running the graph again shows which one that was.
// The inputs at the positions `written` are copied for that run.
void add_failed_operation(const PythonError& error, const Graph& graph, std::span<PyObject* const> inputs,
                          std::span<const int> written);

}  // namespace torchtrace
