// Weak keys for a cache whose values may refer back to them. A weak reference is not enough for that, and
// CPython's collector can't help: it sees neither C++ objects nor the constants of code objects.
#pragma once

#include <span>
#include <vector>

#include "python/ref.h"

namespace torchtrace {

// References that are wanted only while the program can reach all of the keys.
struct Holding {
  std::vector<PyObject*> keys;
  std::vector<const Ref*> references;  // several holdings may list the same one
};

// For each holding, whether it is wanted. It errs towards yes: a reference that it doesn't find or isn't told
// of counts as the program's. Runs no Python code.
std::vector<bool> find_wanted(std::span<const Holding> holdings);

}  // namespace torchtrace
