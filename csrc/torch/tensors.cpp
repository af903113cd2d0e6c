#include "torch/tensors.h"

#include <ATen/ops/_unsafe_view.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/python_symnode.h>

#include <algorithm>

#include "python/objects.h"
#include "torch/aten.h"
#include "torch/symbolic.h"

namespace torchtrace {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

// Any other key marks a tensor with behaviour of its own.
const std::uint64_t kPlainKeys =
    (DispatchKeySet(DispatchKey::Dense) | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
     c10::autocast_dispatch_keyset)
        .raw_repr() |
    c10::full_backend_mask;
const std::uint64_t kOrdinaryKeys =
    kPlainKeys | DispatchKeySet({DispatchKey::Conjugate, DispatchKey::Negative}).raw_repr();

// LibTorch's own accessors for these are calls, and guards read them of each parameter on each call.
struct Fields : c10::TensorImpl {
  static constexpr auto kLayout = &Fields::sizes_and_strides_;
  static constexpr auto kHasPolicy = &Fields::matches_policy;  // as a tensor with symbols has
  static constexpr auto kDevice = &Fields::device_opt_;
};

const torch::autograd::AutogradMeta* autograd_meta(const at::Tensor& tensor) {
  return static_cast<const torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
}

bool is_ordinary(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!tensor.defined() || (impl.key_set().raw_repr() & ~kOrdinaryKeys) != 0) return false;
  // Asking for the tangent takes a lock, so first rule out the tensors that can't have one.
  const auto* autograd = autograd_meta(tensor);
  return autograd == nullptr || (!autograd->fw_grad_ && !autograd->is_view_) || !tensor._fw_grad(0).defined();
}

// Nothing for a view whose base was since modified in a way that autograd forbids.
std::optional<bool> is_leaf(const at::Tensor& tensor) {
  const auto* autograd = autograd_meta(tensor);
  if (autograd == nullptr) return true;
  if (!autograd->is_view_) return !autograd->grad_fn_;
  try {
    return tensor.is_leaf();
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

bool fits_pattern(c10::IntArrayRef sizes, c10::IntArrayRef strides, const TensorPattern& pattern) {
  const TensorMeta& meta = pattern.meta;
  if (sizes.size() != meta.sizes.size()) return false;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (meta.size(dim).is_constant() ? sizes[dim] != meta.sizes[dim] : sizes[dim] < 2) return false;
    const int inner = pattern.inner[dim];
    const bool fits = meta.stride(dim).is_constant()  ? strides[dim] == meta.strides[dim]
                      : inner == TensorPattern::kFree ? strides[dim] >= 2
                                                      : strides[dim] == sizes[inner] * strides[inner];
    if (!fits) return false;
  }
  return true;
}

// For so few items a loop is faster than the memcmp that std::equal calls.
inline bool same_items(c10::IntArrayRef actual, const std::vector<std::int64_t>& expected) {
  if (actual.size() != expected.size()) return false;
  std::int64_t difference = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) difference |= actual[i] ^ expected[i];
  return difference == 0;
}

bool has_dimensions(const at::Tensor& tensor, const TensorMeta& meta) {
  return same_items(tensor.sizes(), meta.sizes) && same_items(tensor.strides(), meta.strides);
}

// No element is reached through the stride of a dimension of size 1, so a symbol may get that one wrong.
bool has_dimensions(const at::Tensor& tensor, const TensorMeta& meta, SymbolValues symbols) {
  if (!meta.has_symbols() && has_dimensions(tensor, meta)) return true;
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  if (sizes.size() != meta.sizes.size()) return false;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != meta.size(dim).at(symbols)) return false;
    if (sizes[dim] > 1 && tensor.numel() > 0 && strides[dim] != meta.stride(dim).at(symbols)) return false;
  }
  return true;
}

bool has_such_history(const at::Tensor& tensor, const TensorMeta& meta) {
  return tensor.requires_grad() == meta.requires_grad && tensor.is_inference() == meta.is_inference &&
         is_leaf(tensor) == meta.is_leaf;
}

// Whether autograd has nothing to do with the tensor. A view gets its history and tangent from its base.
bool is_inert(const at::Tensor& tensor) {
  const auto* autograd = autograd_meta(tensor);
  if (autograd == nullptr) return true;
  if (autograd->requires_grad_ || autograd->grad_fn_ || autograd->fw_grad_) return false;
  if (!autograd->is_view_) return true;
  const auto& view = static_cast<const torch::autograd::DifferentiableViewMeta&>(*autograd);
  return (!view.has_bw_view() || is_inert(view.get_backward_view().base_)) &&
         (!view.has_fw_view() || is_inert(view.get_forward_view().base_));
}

// True of nearly every tensor that matches a meta without symbols, and of no other.
[[gnu::flatten]] bool plainly_matches(const at::Tensor& tensor, const TensorMeta& meta) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const std::optional<c10::Device>& device = impl.*Fields::kDevice;
  const c10::impl::SizesAndStrides& layout = impl.*Fields::kLayout;
  if ((impl.key_set().raw_repr() & ~kPlainKeys) != 0 || meta.is_conj || meta.is_neg || meta.has_symbols() ||
      (impl.*Fields::kHasPolicy)(c10::TensorImpl::SizesStridesPolicy::CustomStrides) ||
      tensor.is_inference() != meta.is_inference || !device ||
      static_cast<std::int8_t>(device->type()) != meta.device_type || device->index() != meta.device_index ||
      !impl.dtype().isScalarType(dtype_of(meta)) || !same_items(layout.sizes_arrayref(), meta.sizes) ||
      !same_items(layout.strides_arrayref(), meta.strides)) {
    return false;
  }
  if (!meta.requires_grad) return meta.is_leaf && is_inert(tensor);
  const auto* autograd = autograd_meta(tensor);
  return autograd != nullptr && !autograd->is_view_ && !autograd->fw_grad_ &&
         !autograd->grad_fn_ == meta.is_leaf && (autograd->requires_grad_ || autograd->grad_fn_);
}

// While it lives, operations on this thread go straight to their kernels.
class OutsideAllModes {
  c10::impl::ForceDispatchKeyGuard keys_{
      DispatchKeySet(DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

// The same memory, with no link to the tensor's version counter or history.
at::Tensor raw_alias(const at::Tensor& tensor, const TensorMeta& layout) {
  return make_tensor(layout, tensor.storage(), tensor.storage_offset());
}

}  // namespace

bool is_tensor_type(PyTypeObject* type) {
  static PyTypeObject* const base = as_type(imported("torch._C", "TensorBase").release());
  return THPVariable_CheckTypeExact(type) || PyType_IsSubtype(type, base) != 0;
}

bool is_plain_tensor(PyObject* object) { return THPVariable_CheckExact(object); }

const at::Tensor& unwrap(PyObject* tensor) { return THPVariable_Unpack(tensor); }

Ref wrap(const at::Tensor& tensor) { return steal_or_throw(THPVariable_Wrap(tensor)); }

Ref wrap(const Size& size) { return Ref::steal(py::cast(to_symint(size)).release().ptr()); }

std::optional<Size> size_in(PyObject* object) {
  return torch::is_symint(object) ? std::optional(to_size(py::cast<c10::SymInt>(object))) : std::nullopt;
}

std::optional<c10::Scalar> to_scalar(PyObject* number) {
  if (PyBool_Check(number)) return number == Py_True;
  if (PyFloat_CheckExact(number)) return PyFloat_AS_DOUBLE(number);
  if (!PyLong_CheckExact(number)) return std::nullopt;
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(number, &overflow);
  return overflow == 0 ? std::optional<c10::Scalar>(value) : std::nullopt;
}

TensorMeta plain_meta(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype,
                      c10::Device device) {
  return {.sizes = sizes.vec(),
          .strides = strides.vec(),
          .dtype = static_cast<std::int8_t>(dtype),
          .device_type = static_cast<std::int8_t>(device.type()),
          .device_index = static_cast<std::int8_t>(device.index()),
          .is_inference = c10::InferenceMode::is_enabled()};
}

TensorMeta plain_meta(const at::Tensor& tensor) {
  if (!has_symbols(tensor))
    return plain_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type(), tensor.device());
  TensorMeta meta = plain_meta({}, {}, tensor.scalar_type(), tensor.device());
  meta.set_layout(to_sizes(tensor.sym_sizes()), to_sizes(tensor.sym_strides()));
  return meta;
}

std::int64_t extent_of(const TensorMeta& meta) {
  std::int64_t extent = 1;
  for (std::size_t dim = 0; dim < meta.sizes.size(); ++dim) {
    if (meta.sizes[dim] == 0) return 0;
    extent += (meta.sizes[dim] - 1) * meta.strides[dim];
  }
  return extent;
}

std::optional<TensorMeta> describe(const at::Tensor& tensor) {
  if (!is_ordinary(tensor) || !tensor.has_storage()) return std::nullopt;
  const std::optional<bool> leaf = is_leaf(tensor);
  if (!leaf) return std::nullopt;
  TensorMeta meta = plain_meta(tensor);
  meta.requires_grad = tensor.requires_grad();
  meta.is_leaf = *leaf;
  meta.is_inference = tensor.is_inference();
  meta.is_conj = tensor.is_conj();
  meta.is_neg = tensor.is_neg();
  return meta;
}

bool matches(const at::Tensor& tensor, const TensorMeta& meta, SymbolValues symbols) {
  return plainly_matches(tensor, meta) ||
         (has_layout(tensor, meta, symbols) && has_such_history(tensor, meta));
}

bool holds_such_elements(const at::Tensor& tensor, const TensorMeta& meta) {
  return is_ordinary(tensor) && !has_symbols(tensor) && tensor.scalar_type() == dtype_of(meta) &&
         tensor.device() == device_of(meta) && tensor.is_conj() == meta.is_conj &&
         tensor.is_neg() == meta.is_neg;
}

bool matches_exactly(const at::Tensor& tensor, const TensorMeta& meta, SymbolValues symbols) {
  if (plainly_matches(tensor, meta)) return true;
  if (!meta.has_symbols())
    return holds_such_elements(tensor, meta) && has_dimensions(tensor, meta) &&
           has_such_history(tensor, meta);
  if (!matches(tensor, meta, symbols)) return false;
  for (int dim = 0; dim < meta.rank(); ++dim) {
    if (tensor.strides()[dim] != meta.stride(dim).at(symbols)) return false;
  }
  return true;
}

bool has_layout(const at::Tensor& tensor, const TensorMeta& meta, SymbolValues symbols) {
  return holds_such_elements(tensor, meta) && has_dimensions(tensor, meta, symbols);
}

std::optional<TensorMeta> describe(PyObject* tensor) {
  return is_tensor_type(Py_TYPE(tensor)) && !has_symbols(unwrap(tensor)) ? describe(unwrap(tensor))
                                                                         : std::nullopt;
}

bool matches(PyObject* object, const TensorPattern& pattern) {
  if (!THPVariable_CheckExact(object) && !is_tensor_type(Py_TYPE(object))) return false;
  const at::Tensor& tensor = unwrap(object);
  const TensorMeta& meta = pattern.meta;
  if (plainly_matches(tensor, meta)) return true;
  return holds_such_elements(tensor, meta) &&
         (meta.has_symbols() ? fits_pattern(tensor.sizes(), tensor.strides(), pattern)
                             : has_dimensions(tensor, meta)) &&
         has_such_history(tensor, meta);
}

std::int64_t size_of(PyObject* tensor, int dim) { return unwrap(tensor).sizes()[dim]; }
std::int64_t stride_of(PyObject* tensor, int dim) { return unwrap(tensor).strides()[dim]; }

at::Tensor make_tensor(const TensorMeta& meta, c10::Storage storage, const Size& offset) {
  // A tensor is an inference tensor if it is made in that mode. Leaving the mode also enables gradients.
  const c10::InferenceMode mode(meta.is_inference);
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype_of(meta), c10::kStrided, device_of(meta)));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                               c10::scalarTypeToTypeMeta(dtype_of(meta)));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(meta.sizes, meta.strides, offset.hint());
  if (meta.requires_grad) tensor.set_requires_grad(true);
  if (meta.requires_grad && !meta.is_leaf) {
    // This operation gives a history without reading data, and autograd doesn't count it as a view.
    const c10::impl::ForceDispatchKeyGuard only_autograd(c10::default_included_set,
                                                         c10::default_excluded_set);
    tensor = at::_unsafe_view(tensor, meta.sizes);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(meta.sizes, meta.strides, offset.hint());
  }
  if (meta.has_symbols() || !offset.is_constant()) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(to_symints(meta.all_sizes()),
                                                        to_symints(meta.all_strides()), to_symint(offset));
  }
  if (meta.is_conj) tensor._set_conj(true);
  if (meta.is_neg) tensor._set_neg(true);
  return tensor;
}

double only_element_of(PyObject* tensor) {
  const at::Tensor& real = unwrap(tensor);
  if (real.storage().nbytes() < (real.storage_offset() + 1) * real.itemsize())
    throw_python(PyExc_RuntimeError, "the tensor has no memory");
  const void* data = real.const_data_ptr();
  return real.scalar_type() == c10::kFloat ? *static_cast<const float*>(data)
                                           : *static_cast<const double*>(data);
}

Ref copy_of(PyObject* tensor) {
  if (!is_tensor_type(Py_TYPE(tensor))) return call_python(attribute(tensor, "clone_state"));
  const std::optional<TensorMeta> meta = describe(tensor);
  if (!meta) return call_python(attribute(call_python(attribute(tensor, "detach")), "clone"));
  at::Tensor copy;
  run_as_binding([&] {
    const OutsideAllModes outside;
    const TensorMeta span = plain_meta({extent_of(*meta)}, {1}, dtype_of(*meta), device_of(*meta));
    copy = make_tensor(*meta, raw_alias(unwrap(tensor), span).clone().storage());
  });
  return wrap(copy);
}

void run_as_binding(void (*body)(void*), void* context) {
  try {
    torch::PyWarningHandler warnings;
    try {
      body(context);
    } catch (...) {
      warnings.set_in_exception();
      throw;
    }
  } catch (const PythonError&) {
    throw;
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    throw PythonError();
  }
}

}  // namespace torchtrace
