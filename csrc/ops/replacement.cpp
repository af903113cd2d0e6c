#include "ops/replacement.h"

#include <algorithm>

// The public accessor allocates a token that is never freed. This template is a friend of the handle.
template <>
class c10::TypedOperatorHandle<torchtrace::KernelWatch> {
 public:
  static const KernelFunction& cpu_kernel(const OperatorHandle& op) {
    return op.operatorDef_->op.lookup(DispatchKeySet(DispatchKey::CPU));
  }
};

namespace torchtrace {

void KernelWatch::add(const c10::OperatorHandle& op) {
  // A plan may hold it whole, and yet multiply by itself.
  if (op.operator_name().name == "aten::matmul")
    add(c10::Dispatcher::singleton().findSchemaOrThrow("aten::mm", ""));
  if (!op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) return;
  const c10::KernelFunction* kernel = &c10::TypedOperatorHandle<KernelWatch>::cpu_kernel(op);
  if (std::ranges::find(kernels_, kernel) == kernels_.end()) kernels_.push_back(kernel);
}

// PyTorch's own kernels have a typed entry point, and one in Python has none.
bool KernelWatch::is_any_replaced() const {
  return std::ranges::any_of(kernels_, [](const c10::KernelFunction* kernel) {
    return !kernel->isValidUnboxed() && !kernel->isValidSymUnboxed();
  });
}

}  // namespace torchtrace
