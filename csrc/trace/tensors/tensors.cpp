// Tensors as Python objects: their attributes and their classes.
#include "trace/tensors/tensors.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "python/introspection.h"
#include "python/native_function.h"
#include "python/package.h"
#include "trace/builtins/builtin.h"
#include "trace/protocols/names.h"
#include "trace/tensors/gradients.h"
#include "trace/tensors/late.h"
#include "trace/tensors/recording.h"
#include "trace/tensors/sizes.h"
#include "trace/tensors/subgraphs.h"
#include "trace/tensors/torch_function.h"

namespace torchtrace {
namespace {

bool is_in(PyObject* names, PyObject* name) { return check(PySet_Contains(names, name)) != 0; }

void require_no_handler(Trace& trace, Tensor* tensor, PyObject* name) {
  if (may_be_handled(trace, tensor))
    graph_break(Reason::TensorOperation, "." + str_of(name) + " under __torch_function__");
}

bool has_same_elements(Trace& trace, Tensor* tensor, Value* value) {
  Tensor* other = as<Tensor>(value);
  if (other == nullptr || other == tensor || may_be_handled(trace, other) || tensor->has_unknown_sizes ||
      other->has_unknown_sizes) {
    return false;
  }
  const TensorMeta& left = meta_of(trace, tensor);
  const TensorMeta& right = meta_of(trace, other);
  return left.all_sizes() == right.all_sizes() && left.dtype == right.dtype &&
         device_name(left) == device_name(right);
}

bool suits_as_gradient(Trace& trace, Tensor* tensor, Value* value) {
  if (!has_same_elements(trace, tensor, value) || !tensor->meta->is_leaf) return false;
  if (as<Tensor>(value)->is_outside() && is_same(trace, tensor, value)) return false;
  return !tensor->is_outside() || find_in_mro(tensor->type, "grad_dtype"_py) == nullptr ||
         is_same(trace, get_field(trace, tensor, "grad_dtype"_py),
                 tensor_attribute(trace, tensor, "dtype"_py));
}

bool has_same_layout(Trace& trace, Tensor* tensor, Value* value) {
  if (!has_same_elements(trace, tensor, value)) return false;
  TensorMeta other = *as<Tensor>(value)->meta;
  other.requires_grad = tensor->meta->requires_grad;
  other.is_leaf = tensor->meta->is_leaf;
  return other == *tensor->meta;
}

void replace_data(Trace& trace, Tensor* tensor, Tensor* data) {
  Recording& recording = trace.recording;
  // As after `tensor.data *= 2`.
  if (data == tensor || (data->data_of == tensor && !recording.replaces_data)) return;
  if (!may_be_late(trace) || tensor->base != tensor)
    graph_break(Reason::TensorOperation, "assigning to .data");
  call_torch(trace, package::replace_data(), {{tensor, data}});
  recording.reads_data = recording.replaces_data = recording.has_stale_views = true;
  Tensor* const joined = data->base->is_outside() ? tensor : data->base;
  Tensor* const kept = data->base->is_outside() ? data->base : tensor;
  if (joined->is_outside()) return;
  for (Tensor* each : recording.tensors) {
    if (each->base != joined) continue;
    each->base = kept;
    each->is_detached = true;
  }
  ++kept->writes;
}

// The guard on modes covers these, and the trace keeps the thread's real modes up to date.
Value* trace_mode_question(const Invocation& call) {
  for (Value* value : call.args.positional) call.trace.pin(require<Constant>(value));
  return trace_pure(call);
}

Value* trace_mode_change(const Invocation& call) { return change_mode(call.trace, call.callee, call.args); }

// A tuple's method, with the result made a torch.Size if it is a tuple of ints. The sizes in it may vary.
Value* as_size(Trace& trace, Value* result) {
  const auto is_int = [](Value* item) { return type_of(item) == &PyLong_Type; };
  if (as<Tuple>(result) == nullptr) return result;
  const Values& items = items_of(trace, result);
  return std::ranges::all_of(items, is_int) ? trace.tuple(items, global_type<"torch", "Size">()) : nullptr;
}

Value* trace_size_method(const Invocation& call) {
  const bool is_reflected = PyDescr_NAME(call.callee) == "__radd__"_py;
  if (is_reflected && as<Tuple>(call[1]) == nullptr) return not_implemented(call.trace);
  PyObject* method = find_in_mro(&PyTuple_Type, is_reflected ? "__add__"_py : PyDescr_NAME(call.callee));
  return as_size(call.trace, torchtrace::call(call.trace, call.trace.known(method),
                                              is_reflected ? Args{{call[1], call[0]}} : call.args));
}

Value* trace_size_numel(const Invocation& call) {
  return torchtrace::call(call.trace, call.trace.known(global<"math", "prod">()), call.args);
}

// PyTorch's own code takes other paths when it is compiled, some with other results, so it is not told.
Value* trace_is_compiling(const Invocation& call) {
  const Frame* asker = call.trace.frame;
  while (asker->caller != nullptr && asker->code->object->co_name == "is_compiling"_py) asker = asker->caller;
  const Ref is_pytorch = call_python(package::is_pytorch(), asker->code->object->co_filename);
  return call.trace.boolean(is_pytorch.get() != Py_True);
}

// Keeping such a view until the graph ends would keep all of its base. A copy would show another grad_fn.
bool is_small_part_of_temporary(const Tensor* tensor) {
  constexpr std::int64_t kLargeBase = 1 << 14;
  const auto count = [](const Tensor* each) {
    return std::reduce(each->meta->sizes.begin(), each->meta->sizes.end(), std::int64_t{1},
                       std::multiplies());
  };
  return !tensor->base->is_outside() && !tensor->meta->requires_grad && count(tensor->base) > kLargeBase &&
         2 * count(tensor) <= count(tensor->base);
}

const BuiltinTable tensors_table = {
    {"torch", "Size",
     [](const Invocation& call) {
       return as_size(call.trace,
                      call.trace.tuple(call.size() == 1 ? collect(call.trace, call[0]) : Values()));
     },
     0, 1},
    {"torch", "Size.__getitem__ Size.__add__ Size.__radd__", trace_size_method, 2, 2},
    {"torch", "Size.__eq__ Size.__ne__ Size.__lt__ Size.__le__ Size.__gt__ Size.__ge__", trace_size_method, 2,
     2},
    {"torch", "Size.numel", trace_size_numel, 1, 1},
    {"torch._C",
     "is_grad_enabled _is_fwd_grad_enabled is_inference_mode_enabled get_default_dtype is_autocast_enabled "
     "get_autocast_dtype "
     "is_autocast_cache_enabled is_autocast_cpu_enabled get_autocast_cpu_dtype get_autocast_gpu_dtype "
     "_is_any_autocast_enabled _get_tracing_state _is_tracing "
     "_len_torch_dispatch_stack _get_cudnn_sdp_enabled _get_flash_sdp_enabled _get_math_sdp_enabled "
     "_get_mem_efficient_sdp_enabled _get_overrideable_sdp_enabled",
     trace_mode_question},
    {"torch._C",
     "_set_grad_enabled set_autocast_enabled set_autocast_dtype set_autocast_cache_enabled "
     "autocast_increment_nesting autocast_decrement_nesting clear_autocast_cache _set_sdp_use_cudnn "
     "_set_sdp_use_flash _set_sdp_use_math _set_sdp_use_mem_efficient _set_sdp_use_overrideable",
     trace_mode_change, 0, 2},
    {"torchtrace._C", "set_inference_mode", trace_mode_change, 3, 3},
    {"torch._C", "_log_api_usage_once", [](const Invocation& call) { return call.trace.none(); }},
    {"torch.compiler", "is_compiling", trace_is_compiling, 0, 0},
    {"torch.compiler", "is_dynamo_compiling", [](const Invocation& call) { return call.trace.boolean(true); },
     0, 0},
    {"torch",
     "_C._nn._parse_to Size.__mul__ Size.__rmul__ Size.__repr__ promote_types can_cast "
     "_C._is_autocast_available "
     "_C._get_privateuse1_backend_name",
     trace_pure},
};

}  // namespace

const TensorMeta& meta_of(Trace& trace, Tensor* tensor) {
  if (tensor->meta) {
    simplify(*tensor->meta, trace.recording.sizes.symbols);
    return *tensor->meta;
  }
  tensor->meta = describe(tensor->real);
  if (!tensor->meta) graph_break(Reason::TensorOperation, "a tensor that is not a plain strided one");
  guard_tensor(trace, tensor);
  tensor->is_literal = is_setting_in_buffer(trace, tensor);
  return *tensor->meta;
}

Value* tensor_attribute(Trace& trace, Tensor* tensor, PyObject* name) {
  check_question(trace, name);
  const bool asks_autograd = name == "requires_grad"_py || name == "grad_fn"_py || name == "is_leaf"_py;
  if (asks_autograd && trace.recording.has_stale_views)
    graph_break(Reason::TensorOperation,
                "reading ." + str_of(name) + " after it changed for memory that has views");
  if (name == "grad"_py || name == "grad_fn"_py) require_no_handler(trace, tensor, name);
  if (name == "grad"_py) return gradient_of(trace, tensor);
  if (name == "grad_fn"_py && meta_of(trace, tensor).is_leaf) return trace.none();
  if (!is_in(package::tensor_attributes(), name))
    graph_break(Reason::TensorOperation, "reading ." + str_of(name));
  return call_torch(trace, global<"builtins", "getattr">(), {{tensor, trace.known(name)}},
                    /*is_question=*/true);
}

void set_tensor_attribute(Trace& trace, Tensor* tensor, PyObject* name, Value* value) {
  require_no_handler(trace, tensor, name);
  if (name == "grad"_py && (tensor->is_outside() || (trace.subgraph == nullptr && tensor->meta->is_leaf)) &&
      (is_none(value) || suits_as_gradient(trace, tensor, value))) {
    set_gradient(trace, tensor, value);
  } else if (name == "data"_py && (resolve(value) == tensor || has_same_layout(trace, tensor, value))) {
    replace_data(trace, tensor, as<Tensor>(value));
  } else if (name == "requires_grad"_py && !tensor->is_outside() && meta_of(trace, tensor).is_leaf) {
    call_special(trace, tensor, "requires_grad_"_py, {value});
  } else {
    graph_break(Reason::TensorOperation, "assigning to ." + str_of(name));
  }
}

Tensor* snapshot(Trace& trace, Tensor* tensor) {
  if (may_be_handled(trace, tensor)) return nullptr;
  auto* copy = trace.make<Tensor>(tensor->type);
  copy->source = tensor->source;
  copy->real = tensor->real;
  copy->node = tensor->node;
  copy->meta = tensor->meta;
  copy->has_unknown_sizes = tensor->has_unknown_sizes;
  copy->unsteady_dims = tensor->unsteady_dims;
  copy->base = tensor->base;
  if (is_small_part_of_temporary(tensor)) {
    copy->base = copy;
    copy->node = add_operation(trace, {.kind = Node::Kind::CallMethod,
                                       .target = Ref::create("clone"_py),
                                       .args = {Argument::of_node(tensor->node)}});
    return copy;
  }
  trace.recording.snapshots.push_back(copy);
  return copy;
}

bool overrides_torch_functions(Trace& trace, Value* value) {
  if (type_of(value) == global_type<"torch", "Tensor">()) return false;
  Value* hook = type_attribute(trace, type_of(value), "__torch_function__"_py);
  return hook != nullptr &&
         resolve(hook)->real.get() != global<"torch._C", "_disabled_torch_function_impl">();
}

bool is_tensor_or_number(Value* value) {
  const PyTypeObject* type = type_of(value);
  if (as<Constant>(value) == nullptr) return as<Tensor>(value) != nullptr || as<Late>(value) != nullptr;
  return type == &PyLong_Type || type == &PyFloat_Type || type == &PyBool_Type || type == &PyComplex_Type;
}

bool is_foreign_to_tensors(Trace& trace, Value* value) {
  if (as<Tensor>(value) != nullptr) return false;
  return std::ranges::none_of(
      std::array{"__torch_function__"_py, "__array__"_py, "__index__"_py, "__float__"_py, "__complex__"_py},
      [&](PyObject* name) { return type_attribute(trace, type_of(value), name) != nullptr; });
}

bool has_stock_callees(Trace& trace, PyObject* function) {
  if (!PyFunction_Check(function)) return true;
  const Ref lookups = call_python(package::lookups_of(), function);
  return lookups.get() != Py_None && std::ranges::all_of(tuple_items(lookups), [&](PyObject* lookup) {
           const auto parts = tuple_items(lookup);
           PyObject* space = parts[0];
           PyObject* name = parts[1];
           Value* found = PyType_Check(space)
                              ? type_attribute(trace, as_type(space), name)
                              : dict_get(trace, named_globals(trace, space), trace.known(name));
           return (found != nullptr ? trace.pin(found) : Py_None) == parts[2];
         });
}

bool has_stock_method(Trace& trace, Value* tensor, PyObject* name) {
  Value* method = type_attribute(trace, type_of(tensor), name);
  if (method == nullptr) return true;
  PyObject* real = trace.pin(resolve(method));
  return real != nullptr && real == PyDict_GetItem(package::stock_methods(), name) &&
         has_stock_callees(trace, real);
}

}  // namespace torchtrace
