// A graph runs in no Python frame, so the traceback of its failure is given entries for the user's lines.
#pragma once

#include <string>

#include "python/ref.h"

namespace torchtrace {

// Adds an entry outside those that the exception has so far. `globals` and `variables` are dicts, or null.
void add_to_traceback(PyObject* exception, const std::string& function, PyObject* filename, int line,
                      PyObject* globals = nullptr, PyObject* variables = nullptr);

}  // namespace torchtrace
