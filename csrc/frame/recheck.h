// Other threads run while a graph does. If the effects that follow it update what the guards read, as
// `count += 1` does, the guards are checked again, and the effects use what they find then.
#pragma once

#include <optional>
#include <span>

#include "frame/session.h"
#include "python/collector.h"

namespace torchtrace {

// Lives for one run of an entry's function, which was given `inputs`.
class Recheck {
 public:
  Recheck(const Entry& entry, std::span<PyObject* const> arguments, PyObject* inputs);
  ~Recheck();
  Recheck(const Recheck&) = delete;
  Recheck& operator=(const Recheck&) = delete;

  // What that function calls around its effects. The first returns whether there are other threads, or has
  // the frame run in CPython if the graph was given what one of them has since taken or changed.
  static PyObject* begin_updates();
  static PyObject* end_updates();

 private:
  static Ref begin(std::span<PyObject* const> args);
  static Ref end(std::span<PyObject* const> args);
  bool passes();

  const Entry& entry_;
  std::span<PyObject* const> arguments_;
  PyObject* inputs_;
  bool had_other_threads_;
  // Freeing a tensor releases the GIL, so none may be freed until the updates are made.
  Ref fresh_inputs_;
  std::optional<CollectorPause> pause_;
  Recheck* outer_;
};

}  // namespace torchtrace
