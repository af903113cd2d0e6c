#include "runtime/windows.h"

#include <torch/csrc/autograd/variable.h>

#include <span>

namespace torchtrace {

bool is_sole_owner(const at::Tensor& tensor) {
  return torch::autograd::impl::is_tensor_stealable(tensor) && tensor.storage().unique();
}

const at::Tensor& Windows::next(void* data, c10::ScalarType dtype, c10::Device device, c10::IntArrayRef sizes,
                                c10::IntArrayRef strides, std::int64_t bytes) {
  if (used_ == tensors_.size()) tensors_.emplace_back();
  at::Tensor& tensor = tensors_[used_++];
  if (!tensor.defined() || tensor.device() != device) {
    TensorMeta meta = plain_meta({0}, {1}, dtype, device);
    meta.is_inference = false;
    tensor =
        make_tensor(meta, c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, device)));
  }
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (tensor.scalar_type() != dtype)
    impl.set_storage_and_dtype(impl.storage(), c10::scalarTypeToTypeMeta(dtype));
  impl.storage().set_data_ptr_noswap({data, device});
  impl.storage().set_nbytes(bytes);
  impl.set_sizes_and_strides(sizes, strides, 0);
  return tensor;
}

void Windows::close() {
  for (at::Tensor& tensor : std::span(tensors_).first(std::exchange(used_, 0))) {
    if (!is_sole_owner(tensor)) {
      // An allocator's own copy would not be on the current stream.
      const c10::Storage& storage = tensor.storage();
      const auto bytes = static_cast<std::int64_t>(storage.nbytes());
      const at::Tensor copy =
          make_tensor(plain_meta({bytes}, {1}, c10::kByte, tensor.device()), storage).clone();
      storage.set_data_ptr_noswap(copy.storage().set_data_ptr({}));
      tensor.reset();
    } else if (tensor.use_count() > 1) {
      tensor.reset();
    }
  }
}

}  // namespace torchtrace
