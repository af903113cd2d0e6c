#include "ops/replacement.h"

#include <algorithm>

// The public accessor allocates a token that is never freed. This template is a friend of the handle.
template <>
class c10::TypedOperatorHandle<torchtrace::KernelWatch> {
 public:
  static const KernelFunction& kernel_of(const OperatorHandle& op, DispatchKey key) {
    return op.operatorDef_->op.lookup(DispatchKeySet(key));
  }
};

namespace torchtrace {
namespace {

const c10::KernelFunction* place_of_kernel(const c10::OperatorHandle& op, c10::DeviceType device) {
  const c10::DispatchKey key = device == c10::kCUDA ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  return op.hasComputedKernelForDispatchKey(key) ? &c10::TypedOperatorHandle<KernelWatch>::kernel_of(op, key)
                                                 : nullptr;
}

// A kernel in C++ has a typed entry point, and one in Python has none.
bool is_untyped(const c10::KernelFunction* kernel) {
  return kernel != nullptr && !kernel->isValidUnboxed() && !kernel->isValidSymUnboxed();
}

}  // namespace

bool is_written_in_python(const c10::OperatorHandle& op, c10::DeviceType device) {
  return is_untyped(place_of_kernel(op, device));
}

void KernelWatch::add(const c10::OperatorHandle& op, c10::DeviceType device) {
  // A plan may hold it whole, and yet multiply by itself.
  if (op.operator_name().name == "aten::matmul")
    add(c10::Dispatcher::singleton().findSchemaOrThrow("aten::mm", ""), device);
  const c10::KernelFunction* kernel = place_of_kernel(op, device);
  if (std::ranges::find(kernels_, kernel) == kernels_.end()) kernels_.push_back(kernel);
}

bool KernelWatch::is_any_replaced() const { return std::ranges::any_of(kernels_, is_untyped); }

}  // namespace torchtrace
