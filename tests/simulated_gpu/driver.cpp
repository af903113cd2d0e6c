// What torchtrace and PyTorch call of CUDA's driver. Most of it is the runtime under another name.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "device.h"
#include "kernels.h"

using namespace simulated_gpu;

namespace {

// Only the runtime remembers an error for cudaGetLastError.
CUresult from_runtime(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  return static_cast<CUresult>(status);
}

template <typename Result, typename Value>
CUresult give(Result* result, Value value) {
  *result = static_cast<Result>(value);
  return CUDA_SUCCESS;
}

CUcontext context_of(int device) {
  return reinterpret_cast<CUcontext>(static_cast<std::uintptr_t>(device) + 1);
}

}  // namespace

extern "C" {

CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "refused by the simulated GPU"); }
CUresult cuDriverGetVersion(int* version) { return from_runtime(cudaDriverGetVersion(version)); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index); }
CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice) { return give(bytes, kDeviceBytes); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return from_runtime(cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), device));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return give(context, context_of(device));
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* is_active) { return give(is_active, 1); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, context_of(current_device())); }

CUresult cuCtxSetCurrent(CUcontext context) {
  return give(&current_device(), reinterpret_cast<std::uintptr_t>(context) - 1);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  static int never_run = 0;
  *module = DryRun::is_on() || is_idle() ? reinterpret_cast<CUmodule>(&never_run)
                                         : reinterpret_cast<CUmodule>(Kernel::load(image));
  return *module != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return give(function, reinterpret_cast<CUfunction>(module));
}

// Only PyTorch calls it, for the kernels that it compiles at run time.
CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                        unsigned, CUstream stream, void**, void**) {
  return from_runtime(cudaLaunchKernel(nullptr, {}, threads, nullptr, 0, stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
  count_launch(config->hStream);
  if (is_idle()) return CUDA_SUCCESS;
  const auto& kernel = *reinterpret_cast<const Kernel*>(function);
  if (kernel.device() != current_device()) return CUDA_ERROR_INVALID_HANDLE;
  if (config->gridDimX == 0 || config->blockDimX > 1024) return CUDA_ERROR_INVALID_VALUE;
  enqueue(config->hStream, kernel.bind(config->gridDimX, config->blockDimX, arguments));
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return from_runtime(cudaStreamCreateWithPriority(stream, flags, 0));
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return give(status, capture_of(stream) != nullptr);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return from_runtime(cudaStreamBeginCapture(stream, static_cast<cudaStreamCaptureMode>(mode)));
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return from_runtime(cudaStreamEndCapture(stream, graph));
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return from_runtime(cudaThreadExchangeStreamCaptureMode(reinterpret_cast<cudaStreamCaptureMode*>(mode)));
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  return from_runtime(cudaGraphInstantiateWithFlags(executable, graph, flags));
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return from_runtime(cudaGraphLaunch(executable, stream));
}

CUresult cuGraphDestroy(CUgraph graph) { return from_runtime(cudaGraphDestroy(graph)); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return from_runtime(cudaGraphExecDestroy(executable)); }
CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return from_runtime(cudaEventCreateWithFlags(event, flags));
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return from_runtime(cudaEventRecord(event, stream));
}
CUresult cuEventQuery(CUevent event) { return from_runtime(cudaEventQuery(event)); }
CUresult cuEventSynchronize(CUevent event) { return from_runtime(cudaEventSynchronize(event)); }

}  // extern "C"
