// The simulated cards: their memory, and the work that is put on their streams.
#pragma once

#include <driver_types.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace simulated_gpu {

inline constexpr int kDeviceCount = 2;
inline constexpr std::size_t kDeviceBytes = std::size_t{80} << 30;

// With SIMULATED_GPU_IDLE set, only integers and booleans are computed, and those that come from floats are
// 0. That is enough to steer most programs. Jobs of any size then show their launches and their memory.
bool is_idle();

// The host crashes if it follows such an address, as it would on a real card. Null if there is no room.
void* allocate(std::size_t bytes);
void release(void* address);
std::size_t bytes_in_use();
bool is_on_device(const void* address);
// Where the bytes really are. A host's address stays as it is.
void* contents_of(const void* address);

int& current_device();

using Work = std::function<void()>;
using Recording = std::vector<Work>;

// Does the work at once, unless the stream is being captured. What it throws is a device-side assertion.
void enqueue(void* stream, Work work);
cudaError_t wait_for(void* stream);
cudaError_t wait_for_device();

cudaError_t begin_capture(void* stream);
cudaError_t end_capture(void* stream, Recording** recording);
// Null unless the stream is being captured.
const Recording* capture_of(void* stream);

// While one lives, PyTorch's kernels may be launched, and do nothing. A stand-in computes their results.
class DryRun {
 public:
  DryRun();
  ~DryRun();
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;

  static bool is_on();
};

// The host has asked the stream for a kernel or a graph.
void count_launch(void* stream);

}  // namespace simulated_gpu

// Those that were not captured, for tests to read through ctypes.
extern "C" std::int64_t simulated_gpu_launches();
