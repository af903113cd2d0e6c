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

void KernelWatch::add(const c10::OperatorHandle& op, c10::DeviceType device) {
  // A plan may hold it whole, and yet multiply by itself.
  if (op.operator_name().name == "aten::matmul")
    add(c10::Dispatcher::singleton().findSchemaOrThrow("aten::mm", ""), device);
  const c10::DispatchKey key = device == c10::kCUDA ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  if (!op.hasComputedKernelForDispatchKey(key)) return;
  const c10::KernelFunction* kernel = &c10::TypedOperatorHandle<KernelWatch>::kernel_of(op, key);
  if (std::ranges::find(kernels_, kernel) == kernels_.end()) kernels_.push_back(kernel);
}

// PyTorch's own kernels have a typed entry point, and one in Python has none.
bool KernelWatch::is_any_replaced() const {
  return std::ranges::any_of(kernels_, [](const c10::KernelFunction* kernel) {
    return !kernel->isValidUnboxed() && !kernel->isValidSymUnboxed();
  });
}

}  // namespace torchtrace
