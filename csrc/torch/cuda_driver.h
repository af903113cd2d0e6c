// NVIDIA's driver, found at run time, so that one build serves any torch and needs no toolkit.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace torchtrace::cuda {

// A context, stream, event, module, function or graph.
using Handle = void*;
using Status = int;

// These two are laid out as CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};
struct LaunchConfig {
  std::array<unsigned, 3> blocks;
  std::array<unsigned, 3> threads;
  unsigned shared_bytes;
  Handle stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

inline constexpr int kRelaxedCapture = 2;

// Each is the function of that name in cuda.h.
struct Driver {
  Status (*GetErrorString)(Status, const char**);
  Status (*DriverGetVersion)(int*);
  Status (*DeviceGetAttribute)(int*, int, int);
  Status (*DeviceTotalMem)(std::size_t*, int);
  Status (*DevicePrimaryCtxRetain)(Handle*, int);
  Status (*CtxGetCurrent)(Handle*);
  Status (*CtxSetCurrent)(Handle);
  Status (*ModuleLoadData)(Handle*, const void*);
  Status (*ModuleGetFunction)(Handle*, Handle, const char*);
  Status (*LaunchKernelEx)(const LaunchConfig*, Handle, void**, void**);
  Status (*StreamCreate)(Handle*, unsigned);
  Status (*StreamIsCapturing)(Handle, int*);
  Status (*StreamBeginCapture)(Handle, int);
  Status (*StreamEndCapture)(Handle, Handle*);
  Status (*ThreadExchangeStreamCaptureMode)(int*);
  Status (*GraphInstantiateWithFlags)(Handle*, Handle, std::uint64_t);
  Status (*GraphLaunch)(Handle, Handle);
  Status (*GraphDestroy)(Handle);
  Status (*GraphExecDestroy)(Handle);
  Status (*EventCreate)(Handle*, unsigned);
  Status (*EventRecord)(Handle, Handle);
  Status (*EventQuery)(Handle);
  Status (*EventSynchronize)(Handle);

  // These are PyTorch's.
  int (*current_stream)(std::int32_t device, Handle*);
  void (*drop_blas_workspaces)(Handle stream);  // null in older releases
};

// False with a torch for the CPU or for ROCm, or a driver older than CUDA 12.
bool is_available();
const Driver& driver();

// Whether TORCHTRACE_CUDA_PREVIEW asks for what has not yet been run on a GPU. docs/gpu.md lists that.
bool is_preview_on();

// Throws c10::Error unless the status is success.
void check(Status status, const char* what);

// The one that PyTorch's own tensors come from.
c10::Allocator* allocator();

// As in 90, for compute capability 9.0.
int architecture_of(c10::DeviceIndex device);

// Makes the device current, for the driver too.
class OnDevice {
 public:
  explicit OnDevice(c10::Device device);

  // PyTorch's current stream there.
  Handle stream() const;
  bool is_capturing() const;

 private:
  c10::DeviceGuard guard_;
};

// While it lives, this thread's calls don't spoil a CUDA graph that the program is capturing.
class BesideCaptures {
 public:
  BesideCaptures() { driver().ThreadExchangeStreamCaptureMode(&mode_); }
  ~BesideCaptures() { driver().ThreadExchangeStreamCaptureMode(&mode_); }
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;

 private:
  int mode_ = kRelaxedCapture;
};

}  // namespace torchtrace::cuda
