#include "infer/targets.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "python/objects.h"

namespace torchtrace {
namespace {

// clang-format off
constexpr std::string_view kQuestions[] = {
    "__len__", "_has_compatible_shallow_copy_type", "broadcast_shapes", "can_cast", "dense_dim", "device", "dim", "dim_order", "dtype",
    "element_size", "get_device", "is_complex", "is_conj", "is_contiguous", "is_cpu", "is_cuda",
    "is_floating_point", "is_inference", "is_ipu", "is_leaf", "is_maia", "is_meta", "is_mkldnn", "is_mps",
    "is_mtia", "is_neg", "is_nested", "is_quantized", "is_same_size", "is_signed", "is_sparse",
    "is_sparse_csr", "is_vulkan", "is_xla", "is_xpu", "itemsize", "layout", "len", "nbytes", "ndim",
    "ndimension", "nelement", "numel", "promote_types", "requires_grad", "result_type", "shape", "size",
    "sparse_dim", "stride", "sym_numel", "sym_size", "sym_stride", "type"};

constexpr std::string_view kViewAttributes[] = {"H", "T", "data", "imag", "mH", "mT", "real"};

constexpr std::string_view kNeedRealTensor[] = {
    "backward", "record_stream", "share_memory_", "storage", "untyped_storage"};

constexpr std::string_view kTensorFunctionModules[] = {
    "torch._jit_internal", "torch._tensor", "torch.functional", "torch.masked._ops", "torch.nn.functional"};

constexpr std::string_view kBindingModules[] = {
    "torch._C._fft", "torch._C._linalg", "torch._C._nn", "torch._C._special"};
// clang-format on

bool is_listed(std::span<const std::string_view> table, std::string_view name) {
  return std::ranges::find(table, name) != table.end();
}

std::string text_attribute(PyObject* owner, const char* name) {
  const Ref value = optional_attribute(owner, name);
  return value && PyUnicode_Check(value.get()) ? str_of(value) : "";
}

PyObject* builtin_getattr() {
  static PyObject* const function = imported("builtins", "getattr").release();
  return function;
}

bool reads_attribute(const Node& call) {
  return call.target.get() == builtin_getattr() && call.args.size() == 2 &&
         call.args[1].kind == Argument::Kind::Constant && PyUnicode_Check(call.args[1].constant.get());
}

bool is_python_builtin(PyObject* callable, const std::string& name) {
  const std::string module = PyCFunction_Check(callable) ? text_attribute(callable, "__module__") : "";
  if (module == "builtins") return name == "abs" || name == "len" || name == "pow";
  return module == "_operator" && name != "call";
}

bool is_binding(PyObject* callable, const std::string& name) {
  static PyObject* const tensor_base = imported("torch._C", "TensorBase").release();
  static PyObject* const functions = imported("torch._C", "_VariableFunctions").release();
  static PyObject* const overload = imported("torch._ops", "OpOverload").release();
  static PyObject* const packet = imported("torch._ops", "OpOverloadPacket").release();
  if (PyObject_TypeCheck(callable, as_type(overload)) || PyObject_TypeCheck(callable, as_type(packet)))
    return true;
  if (Py_IS_TYPE(callable, &PyMethodDescr_Type) || Py_IS_TYPE(callable, &PyWrapperDescr_Type)) {
    return as_object(PyDescr_TYPE(callable)) == tensor_base;
  }
  if (!PyCFunction_Check(callable)) return false;
  if (is_listed(kBindingModules, text_attribute(callable, "__module__"))) return true;
  // Functions that set global state, such as set_num_threads, also claim to be from "torch".
  return optional_attribute(functions, name.c_str()).get() == callable;
}

// By its globals, since a user's wrapper may have copied __module__.
bool is_tensor_function(PyObject* callable) {
  if (!PyFunction_Check(callable)) return false;
  PyObject* module = PyDict_GetItemString(PyFunction_GetGlobals(callable), "__name__");
  return module != nullptr && is_listed(kTensorFunctionModules, str_of(module));
}

}  // namespace

Ref callable_of(const Node& call) {
  if (call.kind == Node::Kind::CallFunction) return call.target;
  static PyObject* const tensor_class = imported("torch", "Tensor").release();
  Ref method = Ref::steal(PyObject_GetAttr(tensor_class, call.target));
  if (!method) PyErr_Clear();
  return method;
}

Target classify(const Node& call, bool first_argument_is_tensor) {
  if (reads_attribute(call) && first_argument_is_tensor)
    return {Target::Kind::Binding, str_of(call.args[1].constant)};
  const bool is_method = call.kind == Node::Kind::CallMethod;
  const Ref callable = callable_of(call);
  if (!callable || (is_method && !first_argument_is_tensor)) return {.name = str_of(call.target)};

  std::string name = is_method ? str_of(call.target) : text_attribute(callable, "__name__");
  if (is_python_builtin(callable, name)) return {Target::Kind::Binding, std::move(name), true};
  if (is_binding(callable, name)) return {Target::Kind::Binding, name.substr(0, name.find('.'))};
  return {is_tensor_function(callable) ? Target::Kind::TorchPython : Target::Kind::Foreign, std::move(name)};
}

bool is_question(const Target& target) { return is_listed(kQuestions, target.name); }

bool needs_real_tensor(const Node& call, const Target& target) {
  if (reads_attribute(call)) return !is_question(target) && !is_listed(kViewAttributes, target.name);
  return target.kind != Target::Kind::Foreign && is_listed(kNeedRealTensor, target.name);
}

bool is_numpy_number(PyObject* object) {
  constexpr std::string_view kTypes[] = {"numpy.float32", "numpy.float64", "numpy.int32", "numpy.int64"};
  return !PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_HEAPTYPE) &&
         is_listed(kTypes, Py_TYPE(object)->tp_name);
}

bool is_plain_constant(PyObject* object) {
  static const auto torch_types = [] {
    std::vector<PyObject*> types;
    for (const char* name : {"dtype", "device", "layout", "memory_format"}) {
      types.push_back(imported("torch", name).release());
    }
    return types;
  }();
  static PyObject* const size_type = imported("torch", "Size").release();
  PyTypeObject* type = Py_TYPE(object);
  if (object == Py_None || object == Py_Ellipsis || type == &PyLong_Type || type == &PyFloat_Type ||
      type == &PyBool_Type || type == &PyUnicode_Type || type == &PyComplex_Type) {
    return true;
  }
  if (type == &PyTuple_Type || as_object(type) == size_type) {
    return std::ranges::all_of(tuple_items(object), is_plain_constant);
  }
  if (type == &PySlice_Type) {
    const auto* slice = reinterpret_cast<PySliceObject*>(object);
    return is_plain_constant(slice->start) && is_plain_constant(slice->stop) &&
           is_plain_constant(slice->step);
  }
  if (is_numpy_number(object)) return true;
  // These three also stand for dtypes.
  if (object == as_object(&PyFloat_Type) || object == as_object(&PyLong_Type) ||
      object == as_object(&PyBool_Type)) {
    return true;
  }
  return std::ranges::find(torch_types, as_object(type)) != torch_types.end();
}

}  // namespace torchtrace
