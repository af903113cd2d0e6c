#include "ops/cached_cast.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "torch/autocast.h"

namespace torchtrace {
namespace {

// A plan may not have made the region's settings real yet.
at::Tensor cast_through_cache(const at::Tensor& weight, c10::ScalarType dtype, bool has_grad_mode) {
  const c10::DeviceType device = weight.device().type();
  const auto restore = c10::make_scope_exit([device, was_cached = at::autocast::is_autocast_cache_enabled(),
                                             earlier = at::autocast::get_autocast_dtype(device)] {
    at::autocast::set_autocast_cache_enabled(was_cached);
    at::autocast::set_autocast_dtype(device, earlier);
  });
  at::autocast::set_autocast_cache_enabled(true);
  at::autocast::set_autocast_dtype(device, dtype);
  const c10::AutoGradMode mode(has_grad_mode);
  const at::Tensor cast = at::autocast::cached_cast(dtype, weight, device);
  return has_grad_mode && !cast.requires_grad() ? at::Tensor() : cast.variable_data();
}

}  // namespace

const c10::OperatorHandle& cached_cast() {
  static const c10::OperatorHandle op = [] {
    // Never removed: the dispatcher may be destroyed first.
    auto* library =
        new torch::Library(torch::Library::FRAGMENT, "torchtrace", std::nullopt, __FILE__, __LINE__);
    library->def("cached_cast(Tensor weight, ScalarType dtype, bool has_grad_mode) -> Tensor",
                 cast_through_cache);
    return c10::Dispatcher::singleton().findSchemaOrThrow(kCachedCast, "");
  }();
  return op;
}

}  // namespace torchtrace
