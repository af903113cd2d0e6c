// CUDA graphs, and the memory that all those of a device share.
#pragma once

#include "python/ref.h"

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <memory>

#include "torch/cuda_driver.h"

namespace torchtrace::cuda {

class LaunchGraph {
 public:
  // Of what `launch` puts on the stream, which is not run. Throws what that throws, or c10::Error.
  LaunchGraph(Handle stream, c10::function_ref<void()> launch);
  void replay(Handle stream) const;

 private:
  struct Destroy {
    void operator()(Handle executable) const;
  };
  std::unique_ptr<void, Destroy> executable_;
};

// One pool of PyTorch's allocator holds the temporaries of every recording, so only one call can use it at a
// time.
class GraphMemory {
 public:
  // Needs the GIL. It lasts as long as the process.
  static GraphMemory& of(c10::Device device);

  // The right to record and replay on one stream.
  class Turn {
   public:
    // It waits for nothing: there is no turn while another thread or stream has the memory.
    Turn(GraphMemory& memory, Handle stream);
    ~Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

    explicit operator bool() const { return memory_ != nullptr; }
    // Before the first replay.
    void use();

   private:
    GraphMemory* memory_;
    Handle stream_;
    bool is_used_ = false;
  };

  // Held by whoever has recordings. When the last is gone, PyTorch may give the pool back to the driver.
  struct Leave {
    void operator()(GraphMemory* memory) const;
  };
  using Share = std::unique_ptr<GraphMemory, Leave>;

  // Calls `record` with a stream of its own current, whose tensors come from the pool, unless about that many
  // bytes would not fit. It needs a turn, and takes the GIL.
  void lend(std::int64_t bytes, Share& share, c10::function_ref<void(Handle stream)> record);

 private:
  explicit GraphMemory(c10::Device device) : device_(device) {}
  void prepare();
  void with_pool(c10::function_ref<void()> work);
  void release_unless_shared();

  c10::Device device_;
  std::atomic<bool> is_taken_ = false;
  Handle last_stream_ = nullptr;
  Handle last_use_ = nullptr;  // an event on that stream
  Handle recording_stream_ = nullptr;
  std::atomic<int> shares_ = 0;
  Ref pool_;
  int loans_ = 0;  // each of which PyTorch counts as a use of the pool
  std::int64_t limit_ = 0;
  std::int64_t largest_loan_ = 0;
};

}  // namespace torchtrace::cuda
