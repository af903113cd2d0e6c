// cuBLAS and cuDNN accept every request and compute nothing. Their functions only need the parameters that
// are used here, since C's calling convention lets a function ignore the rest.
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "device.h"

namespace {

thread_local void* library_stream = nullptr;

int give_handle(void** handle) {
  *handle = static_cast<void*>(&library_stream);
  return 0;
}

int launch() {
  constexpr int kUnsupported = 15;
  simulated_gpu::count_launch(library_stream);
  return simulated_gpu::DryRun::is_on() ? 0 : kUnsupported;
}

}  // namespace

// clang-format off
#define ACCEPTS(name) int name() { return 0; }
#define LAUNCHES(name) int name() { return launch(); }
#define MAKES_HANDLE(name) int name(void** handle) { return give_handle(handle); }
#define SETS_STREAM(name) int name(void*, void* stream) { library_stream = stream; return 0; }

extern "C" {

MAKES_HANDLE(cublasCreate_v2) MAKES_HANDLE(cudnnCreate)
SETS_STREAM(cublasSetStream_v2) SETS_STREAM(cudnnSetStream)

ACCEPTS(cublasDestroy_v2) ACCEPTS(cublasSetWorkspace_v2) ACCEPTS(cublasSetMathMode) ACCEPTS(cublasGetMathMode)
ACCEPTS(cublasSetPointerMode_v2) ACCEPTS(cublasGetPointerMode_v2) ACCEPTS(cublasSetSmCountTarget)
ACCEPTS(cudnnBackendDestroyDescriptor) ACCEPTS(cudnnBackendSetAttribute) ACCEPTS(cudnnBackendFinalize)
ACCEPTS(cudnnGetStream)

LAUNCHES(cublasSgemm_v2) LAUNCHES(cublasDgemm_v2) LAUNCHES(cublasCgemm_v2) LAUNCHES(cublasZgemm_v2)
LAUNCHES(cublasSgemv_v2) LAUNCHES(cublasDgemv_v2) LAUNCHES(cublasCgemv_v2) LAUNCHES(cublasZgemv_v2)
LAUNCHES(cublasSgemmStridedBatched) LAUNCHES(cublasDgemmStridedBatched) LAUNCHES(cublasCgemmStridedBatched)
LAUNCHES(cublasZgemmStridedBatched) LAUNCHES(cublasSdot_v2) LAUNCHES(cublasDdot_v2) LAUNCHES(cublasDotEx)
LAUNCHES(cublasGemmEx) LAUNCHES(cublasSgemmEx) LAUNCHES(cublasGemmStridedBatchedEx) LAUNCHES(cublasLtMatmul)
LAUNCHES(cudnnBackendExecute) LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx) LAUNCHES(cudnnBatchNormalizationBackwardEx)
    // clang-format on

    using Unused = void*;

// There is always one algorithm, and it needs no workspace.
int cublasLtMatmulAlgoGetHeuristic(Unused, Unused, Unused, Unused, Unused, Unused, Unused, int, Unused,
                                   int* count) {
  *count = 1;
  return 0;
}

int cudnnBackendCreateDescriptor(int, void** descriptor) { return give_handle(descriptor); }

// Every number is 0, and every list is empty but for those of descriptors, such as the engines to choose
// from.
int cudnnBackendGetAttribute(Unused, int, int type, std::int64_t room, std::int64_t* count, void* values) {
  constexpr int kInt64 = 3;
  constexpr int kDescriptor = 15;
  constexpr int kInt32 = 23;
  if (room > 0 && (type == kInt32 || type == kInt64)) std::memset(values, 0, type == kInt32 ? 4 : 8);
  if (count != nullptr) *count = type == kDescriptor || type == kInt64 ? 1 : 0;
  return 0;
}

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Unused, int, int, Unused, Unused, Unused, Unused,
                                                             Unused, std::size_t* bytes) {
  *bytes = 0;
  return 0;
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Unused, int, int, Unused, Unused,
                                                         std::size_t* bytes) {
  *bytes = 0;
  return 0;
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Unused, int, int, Unused, Unused, Unused, Unused,
                                                      Unused, Unused, Unused, std::size_t* bytes) {
  *bytes = 0;
  return 0;
}

}  // extern "C"
