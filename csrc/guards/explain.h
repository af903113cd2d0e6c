// Guards in words.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "guards/guard_set.h"

namespace torchtrace {

// As in "L['self'].layers.0.weight".
// `arguments` may give those their names.
std::string source_name(const GuardSet& guards, SourceId id, std::span<const std::string> arguments = {});

// As in "L['x'].size(0)".
inline std::string dimension_name(const std::string& tensor, const char* part, int dim) {
  return tensor + "." + part + "(" + std::to_string(dim) + ")";
}

// One readable condition a line.
std::vector<std::string> conditions(const GuardSet& guards);

struct Difference {
  std::string subject;
  std::string expected;
  std::string found;
  std::vector<std::string> varied{};  // the names of the numbers, strings, sizes and strides that changed
};

inline std::string to_string(const Difference& difference) {
  return difference.subject + " was " + difference.expected + ", is now " + difference.found;
}

// Every guard that fails for these arguments, except those that depend on one that fails.
std::vector<Difference> differences(const GuardSet& guards, std::span<PyObject* const> arguments,
                                    const Modes& modes);

}  // namespace torchtrace
