// While a method of an optimized module runs in CPython, the calls that it makes of that module, and of the
// modules within it, are captured. The method gets the original as `self`, so it can tell no difference.
#pragma once

#include <memory>
#include <span>
#include <unordered_map>

#include "frame/session.h"

namespace torchtrace {

class Reach {
 public:
  struct Target {
    Shared<Session> session;  // the one that the module would have if it were optimized itself
    Ref shown;
  };

  Reach(PyObject* root, PyObject* options) : root_(root), options_(options) {}

  // Null unless the frame is the `__call__` or `forward` of such a module.
  const Target* target_of(PyObject* function, std::span<PyObject* const> parameters);

 private:
  PyObject* root_;
  PyObject* options_;
  Ref parts_;  // by id, once they are needed
  std::unordered_map<PyObject*, Target> targets_;
};

}  // namespace torchtrace
