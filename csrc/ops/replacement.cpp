#include "ops/replacement.h"

#include <algorithm>
#include <cstring>

#include "python/package.h"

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

// Its functor, which is its first member and has no accessor.
const void* identity_of(const c10::KernelFunction* kernel) {
  const void* functor = nullptr;
  std::memcpy(static_cast<void*>(&functor), static_cast<const void*>(kernel), sizeof functor);
  return functor;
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
  if (std::ranges::count(kernels_, kernel, &Watched::place) > 0) return;
  const bool is_pytorchs =
      device == c10::kCUDA && is_untyped(kernel) &&
      call_python(package::has_pytorchs_own_override(), make_str(c10::toString(op.operator_name()))).get() ==
          Py_True;
  kernels_.push_back({kernel, is_pytorchs ? identity_of(kernel) : nullptr});
}

bool KernelWatch::is_any_replaced() const {
  return std::ranges::any_of(kernels_, [](const Watched& kernel) {
    return is_untyped(kernel.place) &&
           (kernel.pytorchs_own == nullptr || identity_of(kernel.place) != kernel.pytorchs_own);
  });
}

}  // namespace torchtrace
