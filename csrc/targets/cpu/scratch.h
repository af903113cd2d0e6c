// Memory that a thread keeps from one call to the next.
#pragma once

#include <cstddef>
#include <memory>
#include <new>

namespace torchtrace::kernels {

class Scratch {
 public:
  // Aligned for any vector. What an earlier call returned is lost.
  std::byte* at_least(std::size_t bytes) {
    if (bytes > size_) {
      memory_.reset(static_cast<std::byte*>(::operator new(bytes, kAlignment)));
      size_ = bytes;
    }
    return memory_.get();
  }

 private:
  static constexpr std::align_val_t kAlignment{64};

  struct Free {
    void operator()(std::byte* memory) const { ::operator delete(memory, kAlignment); }
  };

  std::unique_ptr<std::byte, Free> memory_;
  std::size_t size_ = 0;
};

}  // namespace torchtrace::kernels
