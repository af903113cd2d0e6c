#include "targets/cuda/program.h"

#include <limits>
#include <map>

#include "device_sources.h"
#include "targets/cuda/background.h"
#include "targets/cuda/compiler.h"

namespace torchtrace::cuda {
namespace {

// A kernel may then start while the one before it ends, and waits for that one in `after_earlier_kernels`.
bool can_overlap_launches(int architecture) {
  constexpr int kFirstToRecordThat = 12030;
  int version = 0;
  check(driver().DriverGetVersion(&version), "asking for the driver's version");
  return architecture >= 90 && version >= kFirstToRecordThat;
}

void warn_of_failure(const std::string& reason) {
  static std::atomic<bool> has_warned = false;
  if (has_warned.exchange(true)) return;
  TORCH_WARN("torchtrace could not compile a CUDA kernel, and uses PyTorch's instead: ", reason);
}

}  // namespace

std::string Code::whole() const { return kElementsSource + text; }

Program& Program::of(const Code& code, c10::DeviceIndex device) {
  static auto* const mutex = new std::mutex;
  const std::scoped_lock lock(*mutex);
  static auto* const programs = new std::map<std::pair<c10::DeviceIndex, std::string>, Program*>;
  Program*& program = (*programs)[{device, code.text}];
  if (program == nullptr) program = new Program(code, device);
  return *program;
}

Program::Program(const Code& code, c10::DeviceIndex device)
    : name_(code.name),
      overlaps_launches_(can_overlap_launches(architecture_of(device))),
      machine_code_(in_background([code, architecture = architecture_of(device), folder = kernel_folder()] {
        return compile(code.whole(), architecture, folder);
      })) {}

bool Program::load(bool should_wait) {
  if (function_ != nullptr) return true;
  const std::scoped_lock lock(mutex_);
  if (!machine_code_.valid()) return function_ != nullptr;
  if (!should_wait && machine_code_.wait_for(std::chrono::seconds(0)) != std::future_status::ready)
    return false;
  const std::shared_future<std::string> result = std::exchange(machine_code_, {});
  try {
    const BesideCaptures beside;
    Handle module = nullptr;
    Handle function = nullptr;
    check(driver().ModuleLoadData(&module, result.get().data()), "loading a kernel");
    check(driver().ModuleGetFunction(&function, module, name_.c_str()), "loading a kernel");
    function_ = function;
  } catch (const c10::Error& error) {
    warn_of_failure(error.msg());
  } catch (const std::exception& error) {
    warn_of_failure(error.what());
  }
  has_failed_ = function_ == nullptr;
  return function_ != nullptr;
}

void Program::launch(std::int64_t blocks, int threads, std::span<void*> arguments, Handle stream) const {
  TORCH_CHECK(blocks <= std::numeric_limits<int>::max(), name_, " needs more blocks than CUDA can launch");
  static constexpr LaunchAttribute kOverlapping{.id = 6, .value = {1}};  // programmatic stream serialization
  const LaunchConfig config{.blocks = {static_cast<unsigned>(blocks), 1, 1},
                            .threads = {static_cast<unsigned>(threads), 1, 1},
                            .stream = stream,
                            .attributes = &kOverlapping,
                            .attribute_count = overlaps_launches_ ? 1U : 0U};
  check(driver().LaunchKernelEx(&config, function_, arguments.data(), nullptr), name_.c_str());
}

}  // namespace torchtrace::cuda
