// Other threads run while a graph does. If the effects that follow it update what the guards read, as
// `count += 1` does, the guards are checked again, and the effects use what they find then.
#pragma once

#include <cstdint>
#include <span>

#include "frame/session.h"

namespace torchtrace {

// Lives for one run of an entry's function, which was given `inputs`.
class Recheck {
 public:
  Recheck(const Entry& entry, std::span<PyObject* const> arguments, PyObject* inputs);
  ~Recheck();
  Recheck(const Recheck&) = delete;
  Recheck& operator=(const Recheck&) = delete;

  // For a stub whose graph has just returned. False if the graph was given what another thread has since
  // taken or changed.
  static bool passes(PyObject* stub);

 private:
  const Entry& entry_;
  std::span<PyObject* const> arguments_;
  PyObject* inputs_;
  Recheck* outer_;
};

}  // namespace torchtrace
