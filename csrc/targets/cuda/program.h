// A kernel's way from source to launch, on one device.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "torch/cuda_driver.h"

namespace torchtrace::cuda {

// One __global__ function. It is compiled after device/elements.cuh.
struct Code {
  std::string name;
  std::string text;

  std::string whole() const;
};

class Program {
 public:
  // Equal code shares one, which lasts as long as the process. It starts compiling at once.
  static Program& of(const Code& code, c10::DeviceIndex device);

  // Whether it can be launched. One that fails to compile or load never can, and the first of those warns.
  // Its device must be current.
  bool load(bool should_wait);
  bool has_failed() const { return has_failed_; }

  // `arguments` point to the values of the parameters.
  void launch(std::int64_t blocks, int threads, std::span<void*> arguments, Handle stream) const;

 private:
  Program(const Code& code, c10::DeviceIndex device);

  std::string name_;
  bool overlaps_launches_;
  std::shared_future<std::string> machine_code_;  // until it is loaded
  std::mutex mutex_;
  std::atomic<Handle> function_ = nullptr;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace torchtrace::cuda
