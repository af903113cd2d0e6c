// Guards in words.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "guards/guard_set.h"

namespace torchtrace {

// As in "L['self'].layers.0.weight".
std::string source_name(const GuardSet& guards, SourceId id);

// One readable condition a line.
std::vector<std::string> conditions(const GuardSet& guards);

struct Difference {
  std::string subject;
  std::string expected;
  std::string found;
  bool is_new_value = false;  // a number or string, of the same type as before
};

inline std::string to_string(const Difference& difference) {
  return difference.subject + " was " + difference.expected + ", is now " + difference.found;
}

// Every guard that fails for these arguments, except those that depend on one that fails.
std::vector<Difference> differences(const GuardSet& guards, std::span<PyObject* const> arguments,
                                    const Modes& modes);

}  // namespace torchtrace
