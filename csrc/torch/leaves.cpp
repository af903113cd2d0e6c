#include "torch/leaves.h"

#include <torch/csrc/autograd/function.h>

#include "python/native_function.h"
#include "torch/aten.h"
#include "torch/cuda_driver.h"
#include "torch/layout.h"
#include "torch/tensors.h"

namespace torchtrace {
namespace {

// A hook that has been removed leaves an empty dict behind.
bool is_empty_dict(PyObject* tensor, const char* name) {
  const Ref hooks = attribute(tensor, name);
  return PyDict_Check(hooks.get()) && PyDict_Size(hooks) == 0;
}

}  // namespace

bool is_trainable(PyObject* tensor) {
  const std::optional<TensorMeta> meta = describe(tensor);
  return meta && meta->is_leaf &&
         (meta->requires_grad || Py_IS_TYPE(tensor, (global_type<"torch.nn", "Parameter">())));
}

Ref stored_gradient(PyObject* tensor) { return wrap(unwrap(tensor).unsafeGetTensorImpl()->grad()); }

bool is_plain_leaf(PyObject* tensor) {
  namespace impl = torch::autograd::impl;
  const at::Tensor& leaf = unwrap(tensor);
  if (!leaf.requires_grad() || leaf.grad_dtype() != leaf.scalar_type()) return false;
  const std::size_t count = impl::hooks(leaf).size();
  if (count > 1 || (count == 1 && !is_empty_dict(tensor, "_backward_hooks")) ||
      (impl::post_acc_grad_hooks(leaf) && !is_empty_dict(tensor, "_post_accumulate_grad_hooks"))) {
    return false;
  }
  const auto accumulator = impl::try_get_grad_accumulator(leaf);
  return !accumulator || (accumulator->pre_hooks().empty() && accumulator->post_hooks().empty());
}

TensorMeta meta_of_gradient(const TensorMeta& leaf) {
  TensorMeta meta = {.dtype = leaf.dtype, .device_type = leaf.device_type, .device_index = leaf.device_index};
  const Sizes sizes = leaf.all_sizes();
  meta.set_layout(sizes, is_dense(leaf) ? leaf.all_strides() : contiguous_strides(sizes));
  return meta;
}

bool is_trained_natively(const TensorMeta& meta) {
  return device_of(meta).is_cpu() || (device_of(meta).is_cuda() && cuda::is_preview_on());
}

}  // namespace torchtrace
