// What the libFuzzer targets share. Each is a program of its own, and includes this once.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

#include "python/objects.h"

namespace torchtrace {

// Defined by the target. An exception that leaves it is a finding.
void fuzz(std::string_view input);

inline void require(bool holds, const char* claim, std::string_view subject) {
  if (holds) return;
  std::fprintf(stderr, "It is not true that %s:\n%s\n", claim, std::string(subject).c_str());
  std::abort();
}

// Starts an interpreter, runs the source in it, and returns its globals.
inline PyObject* start_python(const char* source) {
  PyConfig config;
  PyConfig_InitIsolatedConfig(&config);
  config.site_import = 0;
  PyConfig_SetBytesString(&config, &config.program_name, TEST_PYTHON);
  const PyStatus status = Py_InitializeFromConfig(&config);
  PyConfig_Clear(&config);
  if (PyStatus_Exception(status) != 0) Py_ExitStatusException(status);
  require(PyRun_SimpleString(source) == 0, "this runs", source);
  return PyModule_GetDict(imported("__main__"));
}

}  // namespace torchtrace

// NOLINTBEGIN(misc-definitions-in-headers, bugprone-reserved-identifier)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  torchtrace::fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}

// The interpreter is never torn down. A leak that grows still meets libFuzzer's limit on memory.
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() { return "detect_leaks=0"; }
// NOLINTEND(misc-definitions-in-headers, bugprone-reserved-identifier)
