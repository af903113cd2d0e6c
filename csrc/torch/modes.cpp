// PyTorch's per-thread and global state: modes and default generators.
#include "torch/tensors.h"

#include <ATen/Context.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/Tensor.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <mutex>
#include <vector>

#include "python/objects.h"
#include "python/package.h"
#include "torch/autocast.h"

namespace torchtrace {
namespace {

using c10::DeviceType;
using c10::DispatchKey;
using c10::DispatchKeySet;

struct AutocastDevice {
  DeviceType type;
  DispatchKey key;
};

constexpr std::array<AutocastDevice, 8> kAutocastDevices = {{
    {DeviceType::CPU, DispatchKey::AutocastCPU},
    {DeviceType::CUDA, DispatchKey::AutocastCUDA},
    {DeviceType::XPU, DispatchKey::AutocastXPU},
    {DeviceType::MPS, DispatchKey::AutocastMPS},
    {DeviceType::HPU, DispatchKey::AutocastHPU},
    {DeviceType::XLA, DispatchKey::AutocastXLA},
    {DeviceType::MTIA, DispatchKey::AutocastMTIA},
    {DeviceType::PrivateUse1, DispatchKey::AutocastPrivateUse1},
}};

// What Modes::settings holds. It has no padding, so equal settings have equal bytes.
struct Settings {
  std::uint64_t excluded_keys;    // autocast is enabled for a device when its key is not among them
  std::uint64_t autocast_dtypes;  // a byte for each device
  std::int16_t autocast_nesting;
  std::uint16_t switches;  // bit i is kSwitches[i]
  c10::ScalarType default_dtype;
  bool autocast_cache;
  bool tracks_views;
  bool forward_grad;

  c10::ScalarType autocast_dtype(std::size_t device) const {
    return static_cast<c10::ScalarType>(static_cast<std::int8_t>(autocast_dtypes >> (8 * device)));
  }
  DispatchKeySet excluded() const { return {DispatchKeySet::RAW, excluded_keys}; }
};

struct Switch {
  const char* name;
  bool (at::Context::*is_on)() const;
  bool is_usually_on;
  void (at::Context::*set)(bool) = nullptr;  // for those that a graph can change
};

constexpr Switch kSwitches[] = {
    {"deterministic algorithms", &at::Context::deterministicAlgorithms, false},
    {"deterministic warnings only", &at::Context::deterministicAlgorithmsWarnOnly, false},
    {"flash attention", &at::Context::userEnabledFlashSDP, true, &at::Context::setSDPUseFlash},
    {"memory-efficient attention", &at::Context::userEnabledMemEfficientSDP, true,
     &at::Context::setSDPUseMemEfficient},
    {"math attention", &at::Context::userEnabledMathSDP, true, &at::Context::setSDPUseMath},
    {"cuDNN attention", &at::Context::userEnabledCuDNNSDP, true, &at::Context::setSDPUseCuDNN},
    {"overrideable attention", &at::Context::userEnabledOverrideableSDP, true,
     &at::Context::setSDPUseOverrideable},
    {"reduced-precision math attention", &at::Context::allowFP16BF16ReductionMathSDP, false},
    {"cuDNN", &at::Context::userEnabledCuDNN, true},
    {"oneDNN", &at::Context::userEnabledMkldnn, true},
    {"NNPACK", &at::Context::userEnabledNNPACK, true},
};

Settings settings_of(const Modes& modes) { return std::bit_cast<Settings>(modes.settings); }

// LibTorch has no getter for it.
int autocast_nesting() {
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting();
}

std::uint64_t autocast_dtypes() {
  std::uint64_t packed = 0;
#pragma GCC unroll 8
  for (std::size_t i = 0; i < kAutocastDevices.size(); ++i)
    packed |= static_cast<std::uint64_t>(at::autocast::get_autocast_dtype(kAutocastDevices[i].type))
              << (8 * i);
  return packed;
}

std::uint16_t switches() {
  const at::Context& context = at::globalContext();
  unsigned packed = 0;
#pragma GCC unroll 16
  for (std::size_t i = 0; i < std::size(kSwitches); ++i) {
    const auto is_on = kSwitches[i].is_on;  // g++'s bounds sanitizer miscompiles this within the call
    packed |= static_cast<unsigned>((context.*is_on)()) << i;
  }
  return static_cast<std::uint16_t>(packed);
}

std::string dtype_name(c10::ScalarType dtype) {
  switch (dtype) {
    case c10::kHalf: return "float16";
    case c10::kBFloat16: return "bfloat16";
    case c10::kFloat: return "float32";
    case c10::kDouble: return "float64";
    default: return c10::toString(dtype);
  }
}

// Asking an accelerator anything before PyTorch has initialized it would break a later fork.
bool is_initialized(DeviceType accelerator) {
  const Ref module = optional_attribute(imported("torch"), c10::DeviceTypeName(accelerator, true).c_str());
  if (!module) return false;
  const Ref question = optional_attribute(module, "is_initialized");
  return !question || call_python(question).get() == Py_True;
}

std::atomic<const c10::impl::DeviceGuardImplInterface*> cuda_devices = nullptr;  // if there are several
bool has_seen_cuda = false;
// The switches belong to the whole process, so they are left to other threads until a trace has set one.
std::atomic<bool> are_switches_traced = false;

}  // namespace

void watch_current_device() {
  const auto* devices = c10::impl::device_guard_impl_registry[static_cast<int>(DeviceType::CUDA)].load();
  if (has_seen_cuda || devices == nullptr || !is_initialized(DeviceType::CUDA)) return;
  has_seen_cuda = true;
  if (devices->deviceCount() > 1) cuda_devices = devices;
}

Modes current_modes() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  const Settings settings{.excluded_keys = keys.excluded_.raw_repr(),
                          .autocast_dtypes = autocast_dtypes(),
                          .autocast_nesting = static_cast<std::int16_t>(autocast_nesting()),
                          .switches = switches(),
                          .default_dtype = c10::get_default_dtype_as_scalartype(),
                          .autocast_cache = at::autocast::is_autocast_cache_enabled(),
                          .tracks_views = keys.included_.has(DispatchKey::ADInplaceOrView),
                          .forward_grad = autograd.get_fw_grad_mode()};
  // Dispatch modes, torch.func and the JIT tracer all work by adding a key for the thread.
  const bool has_extra_keys = !(keys.included_ - c10::default_included_set).empty();
  const auto* const devices = cuda_devices.load(std::memory_order_relaxed);
  return {.grad_enabled = autograd.get_grad_mode(),
          .inference = autograd.get_inference_mode(),
          .intercepted = has_extra_keys || at::impl::torch_function_mode_enabled(),
          .cuda_device = devices != nullptr ? devices->getDevice().index() : c10::DeviceIndex{0},
          .settings = std::bit_cast<decltype(Modes::settings)>(settings)};
}

void restore_modes(const Modes& modes) {
  const Settings settings = settings_of(modes);
  c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  autograd.set_grad_mode(modes.grad_enabled);
  autograd.set_inference_mode(modes.inference);
  autograd.set_fw_grad_mode(settings.forward_grad);

  constexpr DispatchKeySet changeable = c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset;
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ = (keys.excluded_ - changeable) | (settings.excluded() & changeable);
  c10::impl::_force_tls_local_dispatch_key_set(keys);
  c10::impl::tls_set_dispatch_key_included(DispatchKey::ADInplaceOrView, settings.tracks_views);

  for (std::size_t i = 0; i < kAutocastDevices.size(); ++i) {
    at::autocast::set_autocast_dtype(kAutocastDevices[i].type, settings.autocast_dtype(i));
  }
  for (std::size_t i = 0; i < std::size(kSwitches) && are_switches_traced; ++i) {
    const auto set = kSwitches[i].set;
    if (set != nullptr) (at::globalContext().*set)((settings.switches >> i & 1U) != 0);
  }
  at::autocast::set_autocast_cache_enabled(settings.autocast_cache);
  int nesting = autocast_nesting();
  // Leaving the outermost region drops the cached casts, as torch.autocast does.
  if (nesting > 0 && settings.autocast_nesting == 0) at::autocast::clear_cache();
  while (nesting > settings.autocast_nesting) nesting = at::autocast::decrement_nesting();
  while (nesting < settings.autocast_nesting) nesting = at::autocast::increment_nesting();
}

void restore_switches_too() { are_switches_traced = true; }

bool is_autocasting(const Modes& modes) {
  return !settings_of(modes).excluded().isSupersetOf(c10::autocast_dispatch_keyset);
}

std::string to_string(const Modes& modes) {
  const Settings settings = settings_of(modes);
  std::string text = modes.grad_enabled ? "grad on" : "grad off";
  if (modes.inference) text += ", inference mode";
  if (modes.cuda_device != 0) text += ", on cuda:" + std::to_string(modes.cuda_device);
  if (modes.intercepted) text += ", operations intercepted";
  for (std::size_t i = 0; i < kAutocastDevices.size(); ++i) {
    if (settings.excluded().has(kAutocastDevices[i].key)) continue;
    text += ", autocast " + c10::DeviceTypeName(kAutocastDevices[i].type, true) + " " +
            dtype_name(settings.autocast_dtype(i));
  }
  if (settings.autocast_nesting > 1 || (settings.autocast_nesting == 1 && !is_autocasting(modes))) {
    text += ", autocast depth " + std::to_string(settings.autocast_nesting);
  }
  if (!settings.autocast_cache) text += ", autocast cache off";
  text += ", default dtype " + dtype_name(settings.default_dtype);
  for (std::size_t i = 0; i < std::size(kSwitches); ++i) {
    const bool is_on = (settings.switches >> i & 1U) != 0;
    if (is_on != kSwitches[i].is_usually_on) {
      text += std::string(", ") + kSwitches[i].name + (is_on ? " on" : " off");
    }
  }
  return text;
}

bool is_mode_setter(PyObject* callable) {
  static const auto setters = [] {
    std::vector<PyObject*> found;
    for (const char* name :
         {"_set_grad_enabled", "set_autocast_enabled", "set_autocast_dtype", "set_autocast_cache_enabled",
          "autocast_increment_nesting", "autocast_decrement_nesting", "clear_autocast_cache",
          "_set_sdp_use_cudnn", "_set_sdp_use_flash", "_set_sdp_use_math", "_set_sdp_use_mem_efficient",
          "_set_sdp_use_overrideable"}) {
      found.push_back(imported("torch._C", name).release());
    }
    found.push_back(package::set_inference_mode());
    return found;
  }();
  return std::ranges::find(setters, callable) != setters.end();
}

struct RandomState::Saved {
  struct Entry {
    at::Generator generator;
    at::Generator snapshot;
  };
  std::vector<Entry> entries;

  void add(at::Generator generator) {
    const std::scoped_lock lock(generator.mutex());
    entries.push_back({generator, generator.clone()});
  }
};

RandomState::RandomState() : saved_(std::make_shared<Saved>()) {
  at::Context& context = at::globalContext();
  saved_->add(context.defaultGenerator(c10::kCPU));
  static const std::optional<DeviceType> accelerator = at::getAccelerator(false);
  if (!accelerator || !is_initialized(*accelerator)) return;
  const c10::DeviceIndex count = c10::impl::getDeviceGuardImpl(*accelerator)->deviceCount();
  for (c10::DeviceIndex index = 0; index < count; ++index) {
    try {
      saved_->add(context.defaultGenerator({*accelerator, index}));
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the program is capturing a CUDA graph
    }
  }
}

bool RandomState::has_moved() const {
  return std::ranges::any_of(saved_->entries, [](const Saved::Entry& entry) {
    return !entry.generator.get_state().equal(entry.snapshot.get_state());
  });
}

void RandomState::restore() const {
  for (auto& [generator, snapshot] : saved_->entries) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(snapshot.get_state());
  }
}

}  // namespace torchtrace
