// Each of PyTorch's CUDA operators first runs dry, which checks its arguments and allocates its results just
// as on a real card. Then a stand-in that computes those results is put on the stream.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
#include <torch/library.h>

#include <algorithm>
#include <optional>
#include <regex>

#include "device.h"
#include "stand_ins.h"

namespace simulated_gpu {
namespace {

using torch::jit::Stack;

// The caller's modes and profiler must not see a stand-in's work.
struct Unobserved {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  at::DisableRecordFunctionGuard unrecorded;
  c10::AutoGradMode no_grad{false};
};

template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

template <typename Change>
Stack map_tensors(Stack values, const Change& change) {
  for (c10::IValue& value : values) value = map_tensors(value, change);
  return values;
}

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> found;
  map_tensors(value, [&](const at::Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

// What a kernel is passed: the address of a tensor on the device, which it doesn't own, or the value of
// another.
at::Tensor as_passed(const at::Tensor& tensor) {
  at::Tensor passed = !tensor.is_cuda() ? tensor.clone()
                      : tensor.numel() == 0
                          ? at::empty_strided(tensor.sizes(), tensor.strides(), tensor.dtype())
                          : at::from_blob(contents_of(tensor.const_data_ptr()), tensor.sizes(),
                                          tensor.strides(), tensor.dtype());
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
    passed.unsafeGetTensorImpl()->set_wrapped_number(true);
  if (tensor.is_cuda()) {
    passed._set_conj(tensor.is_conj());
    passed._set_neg(tensor.is_neg());
  }
  return passed;
}

bool is_half(c10::ScalarType dtype) { return dtype == c10::kHalf || dtype == c10::kBFloat16; }

// CUDA's kernels compute half types in float32, and round once.
Stack widened(const c10::FunctionSchema& schema, const Stack& arguments) {
  static const std::regex exact("aten::(copy_|fill_|zero_|nextafter_?|random_|_assert_async|index_fill_)");
  if (std::regex_match(schema.name(), exact)) return arguments;
  Stack wide = map_tensors(
      arguments, [](const at::Tensor& x) { return is_half(x.scalar_type()) ? x.to(c10::kFloat) : x; });
  for (std::size_t i = 0; i < wide.size(); ++i) {
    const std::string& name = schema.arguments()[i].name();
    if (name == "half_to_float") wide[i] = false;
    if (name.ends_with("dtype") && wide[i].isInt() && is_half(wide[i].toScalarType())) wide[i] = c10::kFloat;
  }
  return wide;
}

void copy_tensors(const c10::IValue& target, const c10::IValue& source) {
  const std::vector<at::Tensor> targets = tensors_in(target);
  const std::vector<at::Tensor> sources = tensors_in(source);
  for (std::size_t i = 0; i < std::min(targets.size(), sources.size()); ++i) {
    if (targets[i].is_same(sources[i])) continue;
    if (sources[i].dim() == 0) targets[i].fill_(sources[i]);
    if (targets[i].numel() == sources[i].numel()) targets[i].copy_(sources[i].reshape(targets[i].sizes()));
  }
}

bool is_written(const c10::Argument& parameter) {
  return (parameter.alias_info() != nullptr && parameter.alias_info()->isWrite()) ||
         parameter.name().starts_with("running_");
}

void stand_in(const c10::OperatorHandle& op, const Stack& arguments, const Stack& results) {
  const c10::FunctionSchema& schema = op.schema();
  const Stack wide = widened(schema, arguments);
  Stack computed = wide;
  compute(op, computed);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (is_written(schema.arguments()[i])) copy_tensors(arguments[i], wide[i]);
  }
  for (std::size_t i = 0; i < std::min(results.size(), computed.size()); ++i) {
    if (!is_written(schema.returns()[i])) copy_tensors(results[i], computed[i]);
  }
}

void* current_stream(c10::Device device) {
  using Getter = int (*)(std::int32_t, void**);
  static const auto get = reinterpret_cast<Getter>(
      dlsym(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  void* stream = nullptr;
  get(device.index(), &stream);
  return stream;
}

// It follows from the state of the device's generator, which the dry run then advances.
std::optional<std::uint64_t> seed_for(const c10::OperatorHandle& op, Stack& arguments, c10::Device device) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return std::nullopt;
  at::Generator generator = at::globalContext().defaultGenerator(device);
  for (c10::IValue& argument : arguments) {
    if (argument.isGenerator()) generator = std::exchange(argument, {}).toGenerator();
  }
  // A captured draw has no offset yet.
  if (capture_of(current_stream(device)) != nullptr) return 0;
  return c10::get_hash(generator.current_seed(), generator.get_offset());
}

void with_seed(std::uint64_t seed, const Work& work) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const auto restore =
      c10::make_scope_exit([&, state = generator.get_state()] { generator.set_state(state); });
  generator.set_current_seed(seed);
  work();
}

// Its host code reads what its kernels compute, or calls a library that is not simulated.
bool cannot_run_dry(const c10::OperatorHandle& op) {
  static const std::regex solved(
      "aten::(_?linalg_(?!vector_norm|cross)|_fft_|cholesky|_cholesky|triangular_solve|geqrf|ormqr|mode).*");
  return (op.hasTag(at::Tag::dynamic_output_shape) && op.schema().name() != "aten::index") ||
         op.hasTag(at::Tag::data_dependent_output) || std::regex_match(op.schema().name(), solved);
}

void run_on_host(const c10::OperatorHandle& op, Stack& stack, c10::Device device) {
  const cudaError_t status = wait_for(current_stream(device));
  TORCH_CHECK(status == cudaSuccess, "CUDA error: ", status, " while waiting for the simulated GPU");
  const Unobserved unobserved;
  const std::vector<c10::Argument>& parameters = op.schema().arguments();
  const Stack arguments = torch::jit::pop(stack, parameters.size());
  Stack passed = map_tensors(arguments, [](const at::Tensor& tensor) { return as_passed(tensor).clone(); });
  Stack results = passed;
  compute(op, results);
  const auto fill = [](const at::Tensor& on_device, const at::Tensor& values) {
    as_passed(on_device).copy_(values);
    return on_device;
  };
  Stack written;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (is_written(parameters[i]))
      written.emplace_back(
          fill(arguments[i].toTensor().resize_(passed[i].toTensor().sizes()), passed[i].toTensor()));
  }
  results = !written.empty() ? written : map_tensors(results, [&](const at::Tensor& values) {
    return fill(at::empty_strided(values.sizes(), values.strides(), values.options().device(device)), values);
  });
  stack.insert(stack.end(), results.begin(), results.end());
}

void zero_integers(c10::ArrayRef<c10::IValue> results) {
  map_tensors(results.vec(), [](const at::Tensor& each) {
    return each.is_floating_point() ? each : as_passed(each).zero_();
  });
}

// PyTorch has a Triton kernel for it.
bool is_outer_product(const c10::OperatorHandle& op, const Stack& arguments) {
  return op.schema().name() == "aten::bmm" && arguments.size() == 2 && arguments[0].toTensor().size(-1) == 1;
}

class Interceptor : public c10::OperatorKernel {
 public:
  explicit Interceptor(const c10::OperatorHandle& op)
      : is_run_on_host_(cannot_run_dry(op)), is_copy_(op.schema().name() == "aten::copy_") {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    keys = keys.remove(c10::DispatchKey::BackendSelect);
    const bool is_for_device = keys.highestPriorityTypeId() == c10::DispatchKey::CUDA;
    if (!is_for_device || (DryRun::is_on() && !is_run_on_host_)) return op.redispatchBoxed(keys, stack);

    Stack arguments = torch::jit::last(*stack, op.schema().arguments().size()).vec();
    c10::Device device = c10::kCPU;
    bool has_host_operand = false;
    bool has_floats = false;
    map_tensors(arguments, [&](const at::Tensor& tensor) {
      if (device.is_cpu()) device = tensor.device();
      has_host_operand |= tensor.is_cpu();
      has_floats |= tensor.is_floating_point();
      return tensor;
    });
    if (is_run_on_host_ || is_outer_product(op, arguments)) return run_on_host(op, *stack, device);
    if (is_copy_ && has_host_operand) return op.redispatchBoxed(keys, stack);  // which calls cudaMemcpyAsync

    const std::optional<std::uint64_t> seed = seed_for(op, arguments, device);
    {
      const DryRun dry;
      op.redispatchBoxed(keys, stack);
    }
    const Unobserved unobserved;
    if (is_idle() && has_floats) return zero_integers(torch::jit::last(*stack, op.schema().returns().size()));
    const Work work =
        [op, passed = map_tensors(arguments, as_passed),
         results = map_tensors(torch::jit::last(*stack, op.schema().returns().size()).vec(), as_passed)] {
          const Unobserved also_when_replayed;
          stand_in(op, passed, results);
        };
    enqueue(current_stream(device), seed ? Work([=] { with_seed(*seed, work); }) : work);
  }

 private:
  bool is_run_on_host_;
  bool is_copy_;
};

bool launches_kernels(const c10::OperatorHandle& op) {
  static const std::regex on_host(
      "aten::(set_|resize_|is_set_to|record_stream|_local_scalar_dense|_fused_sdp_choice|_use_cudnn.*|_to_"
      "sparse.*)");
  const c10::FunctionSchema& schema = op.schema();
  const bool is_view = !schema.is_mutable() && schema.hasAnyAliasInfo();
  return schema.name() == "aten::copy_" ||
         (op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) && schema.name().starts_with("aten::") &&
          !is_view && !op.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect) &&
          !std::regex_match(schema.name(), on_host));
}

// They sit just above the CUDA kernels, which torchtrace would notice being replaced.
[[maybe_unused]] const bool is_registered = [] {
  auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    if (op && launches_kernels(*op))
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Interceptor>(*op)));
  }
  return true;
}();

}  // namespace
}  // namespace simulated_gpu
