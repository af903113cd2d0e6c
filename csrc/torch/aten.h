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

std::optional<TensorMeta> describe(const at::Tensor& tensor);
bool matches(const at::Tensor& tensor, const TensorMeta& meta);
// The part of that which decides how its memory is read. `meta` is no pattern.
bool has_layout(const at::Tensor& tensor, const TensorMeta& meta);

// Sizes, strides, dtype and device, as of a new tensor made under the current modes.
TensorMeta plain_meta(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype,
                      c10::Device device);
inline TensorMeta plain_meta(const at::Tensor& tensor) {
  return plain_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type(), tensor.device());
}

inline c10::ScalarType dtype_of(const TensorMeta& meta) { return static_cast<c10::ScalarType>(meta.dtype); }
inline c10::Device device_of(const TensorMeta& meta) {
  return {static_cast<c10::DeviceType>(meta.device_type), meta.device_index};
}
// How many elements lie between the first and the last, both included.
std::int64_t extent_of(const TensorMeta& meta);

// A tensor that `meta` describes, over the given memory, which is not touched.
at::Tensor make_tensor(const TensorMeta& meta, c10::Storage storage, std::int64_t offset = 0);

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
