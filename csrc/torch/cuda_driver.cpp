#include "torch/cuda_driver.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/util/env.h>

#include <optional>

#include "torch/shared_library.h"

namespace torchtrace::cuda {
namespace {

std::optional<Driver> find_driver() {
  Driver found{};
  SharedLibrary torch{dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD)};
  torch.find(found.current_stream, "aoti_torch_get_current_cuda_stream");
  if (!torch.is_complete) return std::nullopt;
  torch.find(found.drop_blas_workspaces, "_ZN2at4cuda30clearCublasWorkspacesForStreamEP11CUstream_st");

  SharedLibrary cuda{dlopen("libcuda.so.1", RTLD_LAZY)};
  cuda.find(found.GetErrorString, "cuGetErrorString");
  cuda.find(found.DriverGetVersion, "cuDriverGetVersion");
  cuda.find(found.DeviceGetAttribute, "cuDeviceGetAttribute");
  cuda.find(found.DeviceTotalMem, "cuDeviceTotalMem_v2");
  cuda.find(found.DevicePrimaryCtxRetain, "cuDevicePrimaryCtxRetain");
  cuda.find(found.CtxGetCurrent, "cuCtxGetCurrent");
  cuda.find(found.CtxSetCurrent, "cuCtxSetCurrent");
  cuda.find(found.ModuleLoadData, "cuModuleLoadData");
  cuda.find(found.ModuleGetFunction, "cuModuleGetFunction");
  cuda.find(found.LaunchKernelEx, "cuLaunchKernelEx");
  cuda.find(found.StreamCreate, "cuStreamCreate");
  cuda.find(found.StreamIsCapturing, "cuStreamIsCapturing");
  cuda.find(found.StreamBeginCapture, "cuStreamBeginCapture_v2");
  cuda.find(found.StreamEndCapture, "cuStreamEndCapture");
  cuda.find(found.ThreadExchangeStreamCaptureMode, "cuThreadExchangeStreamCaptureMode");
  cuda.find(found.GraphInstantiateWithFlags, "cuGraphInstantiateWithFlags");
  cuda.find(found.GraphLaunch, "cuGraphLaunch");
  cuda.find(found.GraphDestroy, "cuGraphDestroy");
  cuda.find(found.GraphExecDestroy, "cuGraphExecDestroy");
  cuda.find(found.EventCreate, "cuEventCreate");
  cuda.find(found.EventRecord, "cuEventRecord");
  cuda.find(found.EventQuery, "cuEventQuery");
  cuda.find(found.EventSynchronize, "cuEventSynchronize");
  return cuda.is_complete ? std::optional(found) : std::nullopt;
}

const std::optional<Driver>& driver_if_any() {
  static const std::optional<Driver> found = find_driver();
  return found;
}

}  // namespace

bool is_available() { return driver_if_any().has_value(); }

bool is_preview_on() {
  static const bool is_on = c10::utils::get_env("TORCHTRACE_CUDA_PREVIEW") == "1";
  return is_on;
}

const Driver& driver() { return driver_if_any().value(); }

void check(Status status, const char* what) {
  if (status == 0) return;
  const char* message = nullptr;
  driver().GetErrorString(status, &message);
  TORCH_CHECK(false, "CUDA error: ", message != nullptr ? message : "unknown error", " (", what, ")");
}

c10::Allocator* allocator() { return at::detail::getCUDAHooks().getCUDADeviceAllocator(); }

int architecture_of(c10::DeviceIndex device) {
  constexpr int kMajor = 75;
  constexpr int kMinor = 76;
  int major = 0;
  int minor = 0;
  check(driver().DeviceGetAttribute(&major, kMajor, device), "asking for the compute capability");
  check(driver().DeviceGetAttribute(&minor, kMinor, device), "asking for the compute capability");
  return 10 * major + minor;
}

OnDevice::OnDevice(c10::Device device) : guard_(device) {
  // PyTorch leaves it to a thread's first launch to bind the context.
  Handle context = nullptr;
  check(driver().CtxGetCurrent(&context), "asking for the context");
  if (context != nullptr) return;
  check(driver().DevicePrimaryCtxRetain(&context, device.index()), "asking for the context");
  check(driver().CtxSetCurrent(context), "setting the context");
}

Handle OnDevice::stream() const {
  Handle stream = nullptr;
  TORCH_CHECK(driver().current_stream(guard_.current_device().index(), &stream) == 0,
              "PyTorch has no current CUDA stream");
  return stream;
}

bool OnDevice::is_capturing() const {
  int status = 0;
  return driver().StreamIsCapturing(stream(), &status) != 0 || status != 0;
}

}  // namespace torchtrace::cuda
