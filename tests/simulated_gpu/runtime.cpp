// What PyTorch calls of CUDA's runtime. Any function that is missing here fails in the real library.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>
#include <utility>

#include "device.h"

using namespace simulated_gpu;

namespace {

constexpr int kCudaVersion = 13000;

thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaLaunchConfig_t coming_launch;

cudaError_t noted(cudaError_t status) { return status == cudaSuccess ? status : last_error = status; }

template <typename Result, typename Value>
cudaError_t give(Result* result, Value value) {
  if (result != nullptr) *result = static_cast<Result>(value);
  return cudaSuccess;
}

// They can only be registered after torch is imported, and it asks about the device before it uses one.
void load_stand_ins() {
  static std::atomic<bool> has_begun = false;
  if (has_begun.exchange(true)) return;
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&allocate), &self);
  if (dlopen(std::filesystem::path(self.dli_fname).replace_filename("libstand_ins.so").c_str(), RTLD_NOW))
    return;
  std::fprintf(stderr, "%s\n", dlerror());
  std::abort();
}

// The kernel of torch.cuda._sleep, which has a single thread, is the only one that needs no stand-in.
cudaError_t launch_pytorchs_kernel(dim3 threads, cudaStream_t stream) {
  count_launch(stream);
  return noted(DryRun::is_on() || threads.x == 1 ? cudaSuccess : cudaErrorNoKernelImageForDevice);
}

// Of an H100.
int attribute_of_device(cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrComputeCapabilityMinor: return 0;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxGridDimX: return 0x7fffffff;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 0xffff;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    default: return 0;
  }
}

using Clock = std::chrono::steady_clock;

int unsupported_by_driver() { return cudaErrorNotSupported; }

}  // namespace

// Unnamed parameters make no difference here.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, kCudaVersion); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, kCudaVersion); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(&unsupported_by_driver);
  return give(status, cudaDriverEntryPointSuccess);
}

cudaError_t cudaGetDeviceCount(int* count) { return give(count, kDeviceCount); }
cudaError_t cudaGetDevice(int* device) { return give(device, current_device()); }

cudaError_t cudaSetDevice(int device) {
  return device < 0 || device >= kDeviceCount ? noted(cudaErrorInvalidDevice)
                                              : give(&current_device(), device);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return give(value, attribute_of_device(attribute));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  load_stand_ins();
  *card = {};
  std::strcpy(card->name, "Simulated GPU");
  card->major = attribute_of_device(cudaDevAttrComputeCapabilityMajor);
  card->totalGlobalMem = kDeviceBytes;
  card->multiProcessorCount = attribute_of_device(cudaDevAttrMultiProcessorCount);
  card->warpSize = attribute_of_device(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = attribute_of_device(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsDim[0] = card->maxThreadsDim[1] = card->maxThreadsPerBlock;
  card->maxThreadsDim[2] = 64;
  card->maxThreadsPerMultiProcessor = attribute_of_device(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = 32;
  card->maxGridSize[0] = attribute_of_device(cudaDevAttrMaxGridDimX);
  card->maxGridSize[1] = card->maxGridSize[2] = attribute_of_device(cudaDevAttrMaxGridDimY);
  card->regsPerBlock = card->regsPerMultiprocessor = 1 << 16;
  card->sharedMemPerBlock = attribute_of_device(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute_of_device(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute_of_device(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 0); }
cudaError_t cudaDeviceSynchronize() { return noted(wait_for_device()); }

// Memory

cudaError_t cudaMalloc(void** address, std::size_t bytes) {
  *address = allocate(bytes);
  return *address == nullptr ? noted(cudaErrorMemoryAllocation) : cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  release(address);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* available, std::size_t* total) {
  *available = kDeviceBytes - bytes_in_use();
  return give(total, kDeviceBytes);
}

cudaError_t cudaHostAlloc(void** address, std::size_t bytes, unsigned) {
  return give(address, std::aligned_alloc(256, (bytes + 255) / 256 * 256));
}

cudaError_t cudaFreeHost(void* address) {
  std::free(address);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {.type = is_on_device(address) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered};
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  count_launch(stream);
  if (!DryRun::is_on() || !is_on_device(target))
    enqueue(stream, [=] { std::memmove(contents_of(target), contents_of(source), bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, std::size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(target, source, bytes, kind, nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, std::size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void* target, int byte, std::size_t bytes, cudaStream_t stream) {
  count_launch(stream);
  if (!DryRun::is_on()) enqueue(stream, [=] { std::memset(contents_of(target), byte, bytes); });
  return cudaSuccess;
}

// Streams and events. All work is done by the time that anyone asks.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  give(least, 0);
  return give(greatest, -3);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  return give(stream, reinterpret_cast<cudaStream_t>(new int(priority)));
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return give(priority, stream == nullptr ? 0 : *reinterpret_cast<int*>(stream));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return noted(wait_for(stream)); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return noted(wait_for(stream)); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return give(event, reinterpret_cast<cudaEvent_t>(new Clock::time_point));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete reinterpret_cast<Clock::time_point*>(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  return give(reinterpret_cast<Clock::time_point*>(event), Clock::now());
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const auto span = *reinterpret_cast<Clock::time_point*>(end) - *reinterpret_cast<Clock::time_point*>(start);
  return give(milliseconds, std::chrono::duration<float, std::milli>(span).count());
}

cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }

// Graphs. A graph and an executable graph are each a Recording.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  thread_local cudaStreamCaptureMode own = cudaStreamCaptureModeGlobal;
  std::swap(own, *mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  return noted(begin_capture(stream));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return noted(end_capture(stream, reinterpret_cast<Recording**>(graph)));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return give(status, capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, std::size_t*) {
  give(id, reinterpret_cast<std::uintptr_t>(capture_of(stream)));
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, std::size_t* count) {
  return give(count, reinterpret_cast<Recording*>(graph)->size());
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  return give(executable,
              reinterpret_cast<cudaGraphExec_t>(new Recording(*reinterpret_cast<Recording*>(graph))));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  count_launch(stream);
  for (const Work& work : *reinterpret_cast<Recording*>(executable)) enqueue(stream, work);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete reinterpret_cast<Recording*>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(executable));
}

// PyTorch's kernels. The first four are what nvcc makes of <<<...>>>.

unsigned __cudaPushCallConfiguration(dim3, dim3 threads, std::size_t, cudaStream_t stream) {
  return give(&coming_launch, cudaLaunchConfig_t{.blockDim = threads, .stream = stream});
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3* threads, std::size_t*, cudaStream_t* stream) {
  *threads = coming_launch.blockDim;
  return give(stream, coming_launch.stream);
}

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void*) { return give(kernel, nullptr); }

cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3 threads, void**, std::size_t, cudaStream_t stream) {
  return launch_pytorchs_kernel(threads, stream);
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3 threads, void**, std::size_t, cudaStream_t stream) {
  return launch_pytorchs_kernel(threads, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch_pytorchs_kernel(config->blockDim, config->stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, std::size_t,
                                                                   unsigned) {
  return give(blocks, 2);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)
