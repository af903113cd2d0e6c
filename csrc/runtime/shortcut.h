// A faster way through consecutive steps of a plan: fused kernels, planned memory and no views.
//
// It writes to no tensor that existed before it. So whatever goes wrong, the steps can still be run one by
// one, and they raise eager's own errors.
#pragma once

#include <atomic>
#include <cstddef>
#include <utility>

#include "fusion/schedule.h"

namespace torchtrace {

class Shortcut {
 public:
  Shortcut(fusion::Schedule schedule, std::size_t step_count)
      : schedule_(std::move(schedule)), step_count_(step_count) {}

  // Fills the registers that outlive the steps. False, with none changed, if the steps must be run after all.
  // Needs no GIL.
  bool run(c10::IValue* registers) const;
  std::size_t step_count() const { return step_count_; }

 private:
  fusion::Schedule schedule_;
  std::size_t step_count_;
  // A library call's result was not as predicted, and it never will be.
  mutable std::atomic<bool> is_mistaken_ = false;
};

}  // namespace torchtrace
