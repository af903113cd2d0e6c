#include "torch/overlap.h"

#include <algorithm>
#include <vector>

#include "torch/aten.h"
#include "torch/tensors.h"

namespace torchtrace {
namespace {

// For a tensor with no memory of its own, the address of an object stands in, which is shared by its aliases.
ByteRange range_of(const at::Tensor& tensor) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  const c10::StorageImpl* storage = impl->unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr) return ByteRange::from(impl, 1);
  if (impl->is_python_dispatch() || storage->data() == nullptr) return ByteRange::from(storage, 1);
  return ByteRange::from(storage->data(), storage->nbytes());
}

}  // namespace

bool writes_to_shared_memory(std::span<PyObject* const> inputs, std::span<const std::size_t> written) {
  std::vector<ByteRange> ranges(inputs.size());
  std::ranges::transform(inputs, ranges.begin(), [](PyObject* input) {
    return is_tensor_type(Py_TYPE(input)) ? range_of(unwrap(input)) : ByteRange();
  });
  for (const std::size_t position : written) ranges.at(position).is_written = true;
  return has_written_overlap(ranges);
}

bool has_written_overlap(std::span<ByteRange> ranges) {
  std::ranges::sort(ranges, {}, &ByteRange::begin);
  std::uintptr_t end_of_any = 0;
  std::uintptr_t end_of_written = 0;
  for (const ByteRange& range : ranges) {
    if (range.begin < (range.is_written ? end_of_any : end_of_written)) return true;
    end_of_any = std::max(end_of_any, range.end);
    if (range.is_written) end_of_written = std::max(end_of_written, range.end);
  }
  return false;
}

}  // namespace torchtrace
