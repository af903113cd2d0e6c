// The bridge between LibTorch's tensors, their Python objects and TensorMeta.
#pragma once

#include "python/ref.h"

#include <ATen/core/Tensor.h>

#include <optional>

#include "torch/tensor_meta.h"

namespace torchtrace {

// The object must be a tensor.
const at::Tensor& unwrap(PyObject* tensor);
// The tensor's one Python object; None if it is undefined.
Ref wrap(const at::Tensor& tensor);

// Nothing unless it is a bool, a float, or an int that fits in 64 bits.
std::optional<c10::Scalar> to_scalar(PyObject* number);

// A torch.SymInt, or an int if the size is a constant.
Ref wrap(const Size& size);
// Nothing unless the object is a torch.SymInt.
std::optional<Size> size_in(PyObject* object);

std::optional<TensorMeta> describe(const at::Tensor& tensor);
// Whether a real tensor is as described, for those values of the symbols.
bool matches(const at::Tensor& tensor, const TensorMeta& meta, SymbolValues symbols);
// The same, down to the strides that lead to no element.
bool matches_exactly(const at::Tensor& tensor, const TensorMeta& meta, SymbolValues symbols);
// Whether it is an ordinary real tensor of that dtype and device.
bool holds_such_elements(const at::Tensor& tensor, const TensorMeta& meta);
// The part of `matches` which decides how its memory is read.
bool has_layout(const at::Tensor& tensor, const TensorMeta& meta, SymbolValues symbols);

inline bool has_symbols(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

// Sizes, strides, dtype and device, as of a new tensor made under the current modes.
TensorMeta plain_meta(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype,
                      c10::Device device);
TensorMeta plain_meta(const at::Tensor& tensor);

inline c10::ScalarType dtype_of(const TensorMeta& meta) { return static_cast<c10::ScalarType>(meta.dtype); }
inline c10::Device device_of(const TensorMeta& meta) {
  return {static_cast<c10::DeviceType>(meta.device_type), meta.device_index};
}
// How many elements lie between the first and the last, both included, at the hints.
std::int64_t extent_of(const TensorMeta& meta);

// A tensor that `meta` describes, over the given memory, which is not touched.
at::Tensor make_tensor(const TensorMeta& meta, c10::Storage storage, const Size& offset = 0);

// Tensor::is_alias_of would ask for the data pointers.
inline bool uses_storage(const at::Tensor& tensor, const c10::Storage& storage) {
  return tensor.defined() && tensor.storage().unsafeGetStorageImpl() == storage.unsafeGetStorageImpl();
}

// How a binding passes a Python number where the schema asks for a tensor.
inline bool is_wrapped_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

// Runs body(context) as a PyTorch binding would: its warnings become Python's, and its exception the
// PythonError that eager raises.
void run_as_binding(void (*body)(void*), void* context);
template <typename Body>
void run_as_binding(Body body) {
  run_as_binding([](void* context) { (*static_cast<Body*>(context))(); }, &body);
}

}  // namespace torchtrace
