// Catch2, whichever major version is installed, and Python source as test data.
#pragma once

// LibTorch has a CHECK of its own, which aborts. So a file that sees LibTorch must include this last.
#undef CHECK

#if __has_include(<catch2/catch_test_macros.hpp>)
#include <catch2/catch_test_macros.hpp>
#else
#include <catch2/catch.hpp>
#endif

#include "python/objects.h"

namespace torchtrace {

// Runs `setup` in a new namespace and evaluates `expression` there.
inline Ref evaluate(const char* expression, const char* setup = "") {
  const Ref globals = steal_or_throw(PyDict_New());
  steal_or_throw(PyRun_String(setup, Py_file_input, globals, globals));
  return steal_or_throw(PyRun_String(expression, Py_eval_input, globals, globals));
}

}  // namespace torchtrace
