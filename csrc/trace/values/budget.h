// What one trace may cost. Time is counted, never measured, so that tracing again stops at the same place.
#pragma once

#include <cstddef>

#include "python/ref.h"

namespace torchtrace {

struct Limits {
  long long recompiles = 32;
  long long instructions = 20'000'000;
  long long nodes = 200'000;
  long long inline_depth = 256;
};

// One instruction can copy or walk a whole container, and a trace frees nothing until it ends. So memory and
// items are counted beside instructions, against allowances that grow with the instruction limit.
class Budget {
 public:
  explicit Budget(const Limits& limits);

  // These two break the graph once anything is used up, and let signal handlers run.
  void count_instruction() {
    if (--instructions_left_ < 0 || bytes_left_ < 0) stop();
    tick(1);
  }
  void count_items(std::size_t count) {
    items_left_ -= static_cast<long long>(count);
    if (items_left_ < 0 || bytes_left_ < 0) stop();
    tick(count);
  }

  // Never throws, so it is safe in the middle of a change.
  void count_bytes(std::size_t count) { bytes_left_ -= static_cast<long long>(count); }

  // The trace is over, and what still reads its values must not break.
  void lift();

 private:
  [[noreturn]] void stop() const;
  void tick(std::size_t count) {
    until_signal_check_ -= static_cast<long long>(count);
    if (until_signal_check_ < 0) check_signals();
  }
  void check_signals();

  long long instruction_limit_;
  long long instructions_left_;
  long long items_left_;
  long long bytes_left_;
  long long until_signal_check_ = 0;
};

// Roughly the memory of a constant or a set, without what it refers to.
std::size_t footprint(PyObject* object);

}  // namespace torchtrace
