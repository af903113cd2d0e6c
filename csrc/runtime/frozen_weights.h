// Packed copies of weights, which `freezing` allows. A copy is good while its weight's version and memory
// stay.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <mutex>
#include <tuple>

#include "targets/cpu/product.h"

namespace torchtrace {

// Needs no GIL, and any number of threads may use it.
class FrozenWeights {
 public:
  // All graphs share one, so that a weight is packed once. As each lets go, the copies of dead weights are
  // freed.
  static std::shared_ptr<FrozenWeights> share();

  // The product's right side, which lies in `weight`, packed. Undefined unless that is a parameter.
  at::Tensor packed(const at::Tensor& weight, const kernels::Product& product);

  // For a write that leaves the version alone.
  static void forget(const at::Tensor& weight);

 private:
  struct Copy {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> weight;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // so that another can't take its address
    std::uint32_t version;
    const void* data;
    at::Tensor packed;
  };
  // The weight, then the offset, sizes and strides of a matrix in it.
  using Key = std::tuple<const c10::TensorImpl*, std::ptrdiff_t, std::int64_t, std::int64_t, std::int64_t,
                         std::int64_t>;

  void drop_dead();

  std::mutex mutex_;
  std::map<Key, Copy> copies_;
};

}  // namespace torchtrace
