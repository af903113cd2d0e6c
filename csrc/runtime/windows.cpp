#include "runtime/windows.h"

#include <c10/core/Allocator.h>

#include <span>

namespace torchtrace {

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
    if (is_sole_owner(tensor)) continue;
    const c10::Storage& storage = tensor.storage();
    storage.set_data_ptr_noswap(
        c10::GetAllocator(storage.device_type())->clone(storage.data(), storage.nbytes()));
    tensor.reset();
  }
}

}  // namespace torchtrace
