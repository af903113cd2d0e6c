// Runs torchtrace's kernels, a block at a time and each thread in turn.
#pragma once

#include "device.h"
#include "threads.h"

namespace simulated_gpu {

class Kernel {
 public:
  // For the current device, from what compiler.cpp has made. Null if it is anything else.
  static Kernel* load(const void* image);

  int device() const { return device_; }
  // The arguments are copied.
  Work bind(unsigned blocks, unsigned threads, void** arguments) const;

 private:
  explicit Kernel(const Entry& entry) : entry_(entry) {}

  const Entry& entry_;
  int device_ = current_device();
  mutable unsigned runs_ = 0;
};

}  // namespace simulated_gpu
