#include "device.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <ranges>
#include <utility>

namespace simulated_gpu {
namespace {

constexpr std::size_t kPage = 1 << 12;
constexpr std::size_t kAddressSpace = std::size_t{1} << 42;

// The first half gives the addresses, and is never accessible. The second holds the contents.
std::byte* address_space() {
  static auto* const start = static_cast<std::byte*>(
      mmap(nullptr, 2 * kAddressSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  return start;
}

struct Pages {
  std::byte* first;
  std::size_t bytes;
};

struct Capture {
  Recording recording;
  bool is_spoiled = false;
};

struct State {
  std::recursive_mutex mutex;
  std::map<void*, Pages> allocations;
  std::size_t next_offset = 0;
  std::size_t bytes_in_use = 0;
  std::map<void*, Capture> captures;
  cudaError_t unreported = cudaSuccess;
};

State& state() {
  static auto* const only = new State;  // PyTorch still frees memory while the process exits
  return *only;
}

thread_local int dry_runs = 0;
std::atomic<std::int64_t> launches = 0;

}  // namespace

bool is_idle() {
  static const bool is_set = std::getenv("SIMULATED_GPU_IDLE") != nullptr;
  return is_set;
}

// No address is used twice, and each block ends at an inaccessible page, so a stray access crashes.
void* allocate(std::size_t bytes) {
  constexpr std::size_t kAlignment = 16;
  constexpr std::size_t kMostPoisoned = 1 << 21;
  const std::scoped_lock lock(state().mutex);
  if (bytes > kDeviceBytes - state().bytes_in_use) return nullptr;
  const Pages pages{address_space() + kAddressSpace + state().next_offset,
                    (bytes + kPage - 1) / kPage * kPage};
  mprotect(pages.first, pages.bytes, PROT_READ | PROT_WRITE);
  std::memset(pages.first, 0xff, std::min(pages.bytes, kMostPoisoned));
  void* const address = pages.first + (pages.bytes - bytes) / kAlignment * kAlignment - kAddressSpace;
  state().next_offset += pages.bytes + kPage;
  state().bytes_in_use += pages.bytes;
  state().allocations[address] = pages;
  return address;
}

void release(void* address) {
  const std::scoped_lock lock(state().mutex);
  const auto allocation = state().allocations.extract(address);
  if (!allocation) return;
  const auto [first, bytes] = allocation.mapped();
  madvise(first, bytes, MADV_DONTNEED);
  mprotect(first, bytes, PROT_NONE);
  state().bytes_in_use -= bytes;
}

std::size_t bytes_in_use() {
  const std::scoped_lock lock(state().mutex);
  return state().bytes_in_use;
}

bool is_on_device(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(address_space()) <
         kAddressSpace;
}

void* contents_of(const void* address) {
  return static_cast<std::byte*>(const_cast<void*>(address)) + (is_on_device(address) ? kAddressSpace : 0);
}

int& current_device() {
  thread_local int device = 0;
  return device;
}

void enqueue(void* stream, Work work) {
  const std::scoped_lock lock(state().mutex);
  if (state().captures.contains(stream)) return state().captures[stream].recording.push_back(std::move(work));
  try {
    work();
  } catch (const std::exception& error) {
    if (is_idle()) return;  // indices may never have been computed
    std::fprintf(stderr, "Assertion on the simulated GPU: %.200s\n", error.what());
    state().unreported = cudaErrorAssert;
  }
}

// Unlike a real card, it reports a failed assertion only once, so that later tests can run.
cudaError_t wait_for(void* stream) {
  const std::scoped_lock lock(state().mutex);
  if (!state().captures.contains(stream)) return std::exchange(state().unreported, cudaSuccess);
  state().captures[stream].is_spoiled = true;
  return cudaErrorStreamCaptureUnsupported;
}

cudaError_t wait_for_device() {
  const std::scoped_lock lock(state().mutex);
  for (Capture& capture : std::views::values(state().captures)) capture.is_spoiled = true;
  return state().captures.empty() ? wait_for(nullptr) : cudaErrorStreamCaptureUnsupported;
}

cudaError_t begin_capture(void* stream) {
  const std::scoped_lock lock(state().mutex);
  if (stream == nullptr) return cudaErrorStreamCaptureUnsupported;
  return state().captures.try_emplace(stream).second ? cudaSuccess : cudaErrorIllegalState;
}

cudaError_t end_capture(void* stream, Recording** recording) {
  const std::scoped_lock lock(state().mutex);
  const auto capture = state().captures.extract(stream);
  *recording = nullptr;
  if (!capture) return cudaErrorIllegalState;
  if (capture.mapped().is_spoiled) return cudaErrorStreamCaptureInvalidated;
  *recording = new Recording(std::move(capture.mapped().recording));
  return cudaSuccess;
}

const Recording* capture_of(void* stream) {
  const std::scoped_lock lock(state().mutex);
  const auto found = state().captures.find(stream);
  return found == state().captures.end() ? nullptr : &found->second.recording;
}

DryRun::DryRun() { ++dry_runs; }
DryRun::~DryRun() { --dry_runs; }
bool DryRun::is_on() { return dry_runs > 0; }

void count_launch(void* stream) { launches += capture_of(stream) == nullptr ? 1 : 0; }

}  // namespace simulated_gpu

std::int64_t simulated_gpu_launches() { return simulated_gpu::launches; }
