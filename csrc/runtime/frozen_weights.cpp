#include "runtime/frozen_weights.h"

#include <ATen/EmptyTensor.h>

namespace torchtrace {

namespace {

std::weak_ptr<FrozenWeights> shared_weights;  // the GIL guards it

}  // namespace

std::shared_ptr<FrozenWeights> FrozenWeights::share() {
  std::shared_ptr<FrozenWeights> shared = shared_weights.lock();
  if (!shared) shared_weights = shared = std::make_shared<FrozenWeights>();
  return {shared.get(), [shared](FrozenWeights* weights) {
            const std::scoped_lock lock(weights->mutex_);
            weights->drop_dead();
          }};
}

void FrozenWeights::forget(const at::Tensor& weight) {
  const std::shared_ptr<FrozenWeights> shared = shared_weights.lock();
  if (!shared) return;
  const std::scoped_lock lock(shared->mutex_);
  std::erase_if(shared->copies_,
                [&](const auto& entry) { return std::get<0>(entry.first) == weight.unsafeGetTensorImpl(); });
}

void FrozenWeights::drop_dead() {
  std::erase_if(copies_, [](const auto& entry) {
    return entry.second.weight.expired() || entry.second.storage.expired();
  });
}

at::Tensor FrozenWeights::packed(const at::Tensor& weight, const kernels::Product& product) {
  if (!weight.requires_grad() || !weight.is_leaf() || weight.is_inference()) return {};
  const kernels::Matrix& right = product.right;
  const std::ptrdiff_t offset =
      static_cast<const float*>(right.data) - static_cast<const float*>(weight.const_data_ptr());
  const Key key = {weight.unsafeGetTensorImpl(), offset, product.depth, product.columns, right.row_stride,
                   right.column_stride};
  const std::uint32_t version = weight.unsafeGetTensorImpl()->version_counter().current_version();
  const std::scoped_lock lock(mutex_);
  if (const auto found = copies_.find(key); found != copies_.end()) {
    const Copy& copy = found->second;
    if (copy.version == version && copy.data == right.data &&
        copy.storage._unsafe_get_target() == weight.storage().unsafeGetStorageImpl())
      return copy.packed;
    copies_.erase(found);
  }
  drop_dead();
  at::Tensor packed = at::detail::empty_cpu({kernels::packed_size(product)}, c10::kFloat);
  kernels::pack_weight(product, packed.mutable_data_ptr<float>());
  copies_.emplace(key, Copy{decltype(Copy::weight)(weight.getIntrusivePtr()),
                            weight.storage().getWeakStorageImpl(), version, right.data, packed});
  return packed;
}

}  // namespace torchtrace
