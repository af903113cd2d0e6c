#pragma once

#include "python/ref.h"

namespace torchtrace {

// Holds the garbage collector off while objects are made that all survive: a collection would only waste
// time.
class CollectorPause {
 public:
  CollectorPause();
  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;
  ~CollectorPause();

 private:
  bool was_enabled_;
};

}  // namespace torchtrace
