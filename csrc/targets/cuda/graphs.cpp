#include "targets/cuda/graphs.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <map>

#include "python/finalization.h"
#include "python/native_function.h"
#include "python/package.h"

namespace torchtrace::cuda {

LaunchGraph::LaunchGraph(Handle stream, c10::function_ref<void()> launch) {
  check(driver().StreamBeginCapture(stream, kRelaxedCapture), "starting to record");
  Handle graph = nullptr;
  const auto destroy = c10::make_scope_exit([&] {
    if (graph != nullptr) driver().GraphDestroy(graph);
  });
  try {
    launch();
  } catch (...) {
    driver().StreamEndCapture(stream, &graph);
    throw;
  }
  check(driver().StreamEndCapture(stream, &graph), "recording");
  Handle executable = nullptr;
  check(driver().GraphInstantiateWithFlags(&executable, graph, 0), "instantiating a graph");
  executable_.reset(executable);
}

void LaunchGraph::replay(Handle stream) const {
  check(driver().GraphLaunch(executable_.get(), stream), "replaying");
}

void LaunchGraph::Destroy::operator()(Handle executable) const {
  const BesideCaptures beside;
  driver().GraphExecDestroy(executable);
}

GraphMemory& GraphMemory::of(c10::Device device) {
  static auto* const memories = new std::map<c10::DeviceIndex, GraphMemory*>;
  GraphMemory*& memory = (*memories)[device.index()];
  if (memory == nullptr) memory = new GraphMemory(device);
  return *memory;
}

GraphMemory::Turn::Turn(GraphMemory& memory, Handle stream)
    : memory_(memory.is_taken_.exchange(true) ? nullptr : &memory), stream_(stream) {
  if (memory_ == nullptr || memory.last_use_ == nullptr || memory.last_stream_ == stream) return;
  const BesideCaptures beside;
  if (driver().EventQuery(memory.last_use_) != 0) std::exchange(memory_, nullptr)->is_taken_ = false;
}

GraphMemory::Turn::~Turn() {
  if (memory_ == nullptr) return;
  if (is_used_) driver().EventRecord(memory_->last_use_, stream_);
  memory_->is_taken_ = false;
}

void GraphMemory::Turn::use() {
  is_used_ = true;
  memory_->last_stream_ = stream_;
}

void GraphMemory::prepare() {
  constexpr unsigned kNonBlocking = 1;
  constexpr unsigned kUntimed = 2;
  constexpr std::size_t kShareOfDevice = 64;
  std::size_t total = 0;
  check(driver().DeviceTotalMem(&total, device_.index()), "asking for the device's memory");
  limit_ = static_cast<std::int64_t>(total / kShareOfDevice);
  // PyTorch's own streams are handed out again and again, so another thread might launch into the recording.
  check(driver().StreamCreate(&recording_stream_, kNonBlocking), "making a stream");
  check(driver().EventCreate(&last_use_, kUntimed), "making an event");
}

// The last share may end on any thread, with or without the GIL.
void GraphMemory::Leave::operator()(GraphMemory* memory) const {
  if (--memory->shares_ > 0 || is_finalizing()) return;
  // The pool also holds the workspaces that cuBLAS keeps for the stream, which later recordings would use.
  if (!is_preview_on() || driver().drop_blas_workspaces == nullptr) return;
  const auto release = [](void* unshared) {
    try {
      static_cast<GraphMemory*>(unshared)->release_unless_shared();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the pool stays reserved
    }
    return 0;
  };
  Py_AddPendingCall(release, memory);
}

void GraphMemory::release_unless_shared() {
  if (shares_ > 0 || !pool_) return;
  const BesideCaptures beside;
  check(driver().EventSynchronize(last_use_), "waiting for the last replay");
  driver().drop_blas_workspaces(recording_stream_);
  const Ref pool = std::exchange(pool_, {});
  largest_loan_ = 0;
  for (int loans = std::exchange(loans_, 0); loans > 0; --loans)
    call_python(global<"torch._C", "_cuda_releasePool">(), make_int(device_.index()), pool);
}

// The GIL also keeps other threads from synchronizing the device, which is an error while any stream records.
void GraphMemory::lend(std::int64_t bytes, Share& share, c10::function_ref<void(Handle)> record) {
  const PyGILState_STATE state = PyGILState_Ensure();
  const auto give_back = c10::make_scope_exit([&] { PyGILState_Release(state); });
  const BesideCaptures beside;
  if (last_use_ == nullptr) prepare();
  if (bytes > limit_) return;
  if (!share) {
    ++shares_;
    share.reset(this);
  }
  if (!pool_) pool_ = call_python(global<"torch.cuda", "graph_pool_handle">());
  // Another allocator than PyTorch's own would not keep what a recording has freed.
  if (str_of(call_python(global<"torch._C", "_cuda_getAllocatorBackend">())) != "native") return;

  void* sample = nullptr;
  with_pool([&] { sample = allocator()->allocate(1).get(); });
  const Ref held = call_python(package::size_of_pool(), pool_, steal_or_throw(PyLong_FromVoidPtr(sample)));
  if (held.get() == Py_None || PyLong_AsLongLong(held) + (bytes > largest_loan_ ? bytes : 0) > limit_) return;
  largest_loan_ = std::max(largest_loan_, bytes);
  with_pool([&] { record(recording_stream_); });
}

// No Python code may run meanwhile: the tensors of a signal's handler or a finalizer would lie in the pool.
void GraphMemory::with_pool(c10::function_ref<void()> work) {
  const Ref index = make_int(device_.index());
  PyObject* const begin = global<"torch._C", "_cuda_beginAllocateCurrentStreamToPool">();
  PyObject* const end = global<"torch._C", "_cuda_endAllocateToPool">();
  // This is how PyTorch names a stream that it did not make.
  const c10::StreamGuard on_stream(
      c10::Stream(c10::Stream::UNSAFE, device_, reinterpret_cast<c10::StreamId>(recording_stream_)));
  call_python(begin, index, pool_);
  ++loans_;
  const auto leave_pool = c10::make_scope_exit([&] {
    if (!Ref::steal(PyObject_CallFunctionObjArgs(end, index.get(), pool_.get(), nullptr))) PyErr_Clear();
  });
  work();
}

}  // namespace torchtrace::cuda
