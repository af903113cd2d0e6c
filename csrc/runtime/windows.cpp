#include "runtime/windows.h"

#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <span>

namespace torchtrace {

const at::Tensor& Windows::next(void* data, c10::ScalarType dtype, c10::IntArrayRef sizes,
                                c10::IntArrayRef strides, std::int64_t bytes) {
  if (used_ == tensors_.size()) tensors_.emplace_back();
  at::Tensor& tensor = tensors_[used_++];
  if (!tensor.defined()) {
    TensorMeta meta = plain_meta({0}, {1}, dtype, c10::kCPU);
    meta.is_inference = false;
    tensor =
        make_tensor(meta, c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, c10::kCPU)));
  }
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (tensor.scalar_type() != dtype)
    impl.set_storage_and_dtype(impl.storage(), c10::scalarTypeToTypeMeta(dtype));
  impl.storage().set_data_ptr_noswap({data, c10::kCPU});
  impl.storage().set_nbytes(bytes);
  impl.set_sizes_and_strides(sizes, strides, 0);
  return tensor;
}

void Windows::close() {
  for (at::Tensor& tensor : std::span(tensors_).first(std::exchange(used_, 0))) {
    if (is_sole_owner(tensor)) continue;
    const c10::Storage& storage = tensor.storage();
    c10::DataPtr copy = c10::GetCPUAllocator()->allocate(storage.nbytes());
    if (storage.nbytes() > 0) std::memcpy(copy.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(copy));
    tensor.reset();
  }
}

}  // namespace torchtrace
