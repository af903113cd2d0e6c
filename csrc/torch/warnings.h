// Holds back the Python warnings of one thread.
#pragma once

#include "python/ref.h"

namespace torchtrace {

// Unlike warnings.catch_warnings, it leaves other threads alone, and the record of what was already shown.
class WarningTrap {
 public:
  WarningTrap();
  ~WarningTrap();
  WarningTrap(const WarningTrap&) = delete;
  WarningTrap& operator=(const WarningTrap&) = delete;

  bool caught_any() const { return caught_any_; }

 private:
  static PyObject* match(PyObject* self, PyObject* message);
  static PyObject* filter();

  Ref filters_;
  WarningTrap* outer_ = nullptr;
  bool caught_any_ = false;
};

}  // namespace torchtrace
