#include "infer/simulator.h"

#include <algorithm>
#include <utility>

#include "infer/dataless.h"
#include "infer/lifting.h"
#include "infer/probe_keys.h"
#include "infer/shape_rules.h"
#include "infer/trial.h"

namespace torchtrace {
namespace {

using enum OperatorFacts::Trait;
using c10::DispatchKey;
using Form = OperatorFacts::Form;

// In elements. Up to the first a real run costs next to nothing; up to the second it costs less than the
// graph break that is the alternative.
constexpr std::int64_t kSmall = 1 << 16;
constexpr std::int64_t kAffordable = 1 << 25;

DispatchKey backend_key(const OperatorCall& call) {
  return c10::computeDispatchKey(std::nullopt, std::nullopt, call.device());
}

bool has_device_kernel(const OperatorCall& call) {
  return call.op.hasKernelForDispatchKey(backend_key(call));
}

template <typename Test>
bool any_tensor(const Stack& values, Test test) {
  bool found = false;
  for_each_tensor(values, [&](const at::Tensor& tensor) { found = found || test(tensor); });
  return found;
}

[[noreturn]] void refuse(Refusal::Kind kind, const OperatorCall& call, const char* reason) {
  throw Refused(kind, call.op.schema().name() + " " + reason);
}

bool is_on_meta_device(const OperatorCall& call) {
  return any_tensor(call.args, [](const at::Tensor& tensor) { return tensor.is_meta(); }) &&
         !any_tensor(call.args,
                     [](const at::Tensor& tensor) { return !tensor.is_meta() && is_dataless(tensor); });
}

bool has_dynamic_shape(const OperatorCall& call) {
  if (!call.facts->has(kDynamicShape)) return false;
  if (call.facts->name == "index") {
    return any_tensor({call.args[1]}, [](const at::Tensor& index) {
      return index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte;
    });
  }
  if (call.facts->name == "_ctc_loss") return call.args[2].isTensor();
  const c10::IValue* output_size = call.named("output_size");
  return output_size == nullptr || output_size->isNone();
}

bool may_divide_integers_by_zero(const OperatorCall& call) {
  const std::string& name = call.facts->name;
  const c10::IValue* rounding = name == "div" ? call.named("rounding_mode") : nullptr;
  const bool rounds = rounding != nullptr && !rounding->isNone();
  if (!rounds && name != "floor_divide" && name != "remainder" && name != "fmod") return false;
  const bool divisor_varies = call.args[1].isTensor() && is_dataless(call.tensor(1));
  return divisor_varies &&
         !any_tensor(call.args, [](const at::Tensor& tensor) { return tensor.is_floating_point(); });
}

// Batch norm updates its running statistics, though its schema doesn't say so.
Stack written_arguments(const OperatorCall& call) {
  Stack written;
  for (const int index : call.facts->written) written.push_back(call.args[index]);
  if (const c10::IValue* mean = call.named("running_mean")) {
    const c10::IValue* training = call.named("training");
    const bool updates = training != nullptr ? training->toBool() : call.facts->name.ends_with("_stats");
    if (updates && call.named("running_var") != nullptr)
      written.insert(written.end(), {*mean, *call.named("running_var")});
  }
  return written;
}

// Meta functions leave it to the kernel to reject a dtype, a mix of devices, the name of a variant, or a
// number that is too large.
bool suits_every_kernel(const OperatorCall& call) {
  const auto is_huge = [](const c10::IValue& value) {
    return value.isDouble() && c10::overflows<float>(value.toDouble());
  };
  if (std::ranges::any_of(call.args, &c10::IValue::isString) || std::ranges::any_of(call.args, is_huge))
    return false;
  const std::string& name = call.facts->name;
  if (name.starts_with("bitwise_") || name == "gcd" || name == "lcm") return false;  // only for integers
  const at::Tensor* first = nullptr;
  return !any_tensor(call.args, [&](const at::Tensor& tensor) {
    if (is_wrapped_number(tensor)) return false;
    if (first == nullptr) first = &tensor;
    const c10::ScalarType dtype = tensor.scalar_type();
    return (dtype != c10::kFloat && dtype != c10::kDouble) || dtype != first->scalar_type() ||
           tensor.device() != first->device();
  });
}

// A kernel may allocate real memory for its result without going through the dispatcher.
Stack without_data(const OperatorCall& call, const Stack& results) {
  return map_tensors(results, [&](const at::Tensor& result) {
    const std::optional<TensorMeta> meta = describe(result);
    if (!meta) refuse(Refusal::Kind::Unsupported, call, "returns a tensor that is not strided");
    const bool is_argument =
        any_tensor(call.args, [&](const at::Tensor& tensor) { return tensor.is_same(result); });
    return is_dataless(result) || is_argument ? result : make_dataless(*meta);
  });
}

bool returns_only_tensors(const OperatorCall& call) {
  return std::ranges::all_of(call.op.schema().returns(), [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType ||
           *result.type() == *c10::ListType::ofTensors();
  });
}

bool asks_about_metadata(const OperatorCall& call) {
  const std::string& name = call.facts->name;
  return name == "is_same_size" || name == "dense_dim" || name == "sparse_dim" ||
         name == "_fused_sdp_choice" || name == "_has_same_storage_numel";
}

// As c10d::allreduce_ and _c10d_functional::wait_tensor do.
bool talks_to_other_processes(const OperatorCall& call) {
  const std::string_view name = call.op.schema().name();
  const std::string_view library = name.substr(0, name.find("::"));
  return library.find("c10d") != std::string_view::npos || library == "_dtensor" || library == "symm_mem";
}

}  // namespace

bool draws_random_numbers(const OperatorCall& call) {
  const c10::IValue* dropout = call.named("dropout_p");
  return call.facts->is_random && (dropout == nullptr || !dropout->isDouble() || dropout->toDouble() != 0);
}

bool is_composite(const OperatorCall& call) {
  return call.op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         !has_device_kernel(call) && !call.op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd);
}

Stack run_own_kernel(const OperatorCall& call) {
  Stack stack = call.args;
  call.op.redispatchBoxed(c10::DispatchKeySet(backend_key(call)), &stack);
  return stack;
}

Stack Simulator::run(const OperatorCall& call) {
  if (NullPointers::are_given()) return run_within_meta_function(call);
  note_effects(call);
  if (!call.facts->is_aten) return run_fake_implementation(call);
  return has_symbols(call) ? compute_with_symbols(call) : compute(call);
}

Stack Simulator::compute_with_symbols(const OperatorCall& call) {
  const OperatorFacts& facts = *call.facts;
  if (asks_about_metadata(call)) return run_own_kernel(call);
  const bool has_rule = facts.sizes != nullptr || facts.views != nullptr;
  if (!has_rule && !facts.is_structured && !has_device_kernel(call) && !facts.has(kDynamicShape)) {
    // Many kernels that only call other operators can compute with symbols. The others say so by throwing.
    try {
      return without_data(call, run_own_kernel(call));
    } catch (const Refused&) {     // NOLINT(bugprone-empty-catch)
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }
  // As a Scalar, a size may come to be too large for the dtype.
  findings_.effects.can_fail_on_data |=
      facts.takes_any_number() && std::ranges::any_of(call.args, &c10::IValue::isSymInt);
  return lift(call, [&](const OperatorCall& example) { return compute(example); });
}

void Simulator::note_effects(const OperatorCall& call) {
  for_each_tensor(written_arguments(call), [&](const at::Tensor& tensor) {
    if (!is_dataless(tensor))
      refuse(Refusal::Kind::Unsupported, call, "writes to a tensor that was not passed in");
    findings_.written.push_back(tensor.storage());
  });
  Effects& effects = findings_.effects;
  effects.is_random |= draws_random_numbers(call);
  // The views that kernels take of their own tensors are always valid.
  effects.can_fail_on_data |= call.checks_data() && call.facts->form != Form::View;
  effects.can_fail_on_data |= may_divide_integers_by_zero(call);
}

Stack Simulator::compute(const OperatorCall& call) {
  const OperatorFacts& facts = *call.facts;
  if (facts.name == "set") refuse(Refusal::Kind::Unsupported, call, "replaces a tensor's storage");
  if (facts.form == Form::Check) return {};
  if (facts.returns_data) {
    const auto varies = [](const at::Tensor& tensor) { return !is_wrapped_number(tensor); };
    if (any_tensor(call.args, varies)) refuse(Refusal::Kind::ReadsData, call, "reads a tensor's values");
    return run_own_kernel(call);
  }
  if (asks_about_metadata(call)) return run_own_kernel(call);
  if (!returns_only_tensors(call)) refuse(Refusal::Kind::Unsupported, call, "returns more than tensors");
  if (has_dynamic_shape(call)) {
    refuse(Refusal::Kind::DataDependentShape, call, "returns a shape that depends on a tensor's values");
  }
  if (std::optional<Stack> tensor = allocate_dataless(call)) return *std::move(tensor);
  if (facts.form == Form::View) return run_own_kernel(call);
  if (is_on_meta_device(call)) {
    const c10::impl::ExcludeDispatchKeyGuard real_kernels(kProbeKeys);
    return without_data(call, run_own_kernel(call));
  }
  if (std::optional<Stack> results = run_structured(call)) return *std::move(results);
  return run_unstructured(call);
}

// The kernel for the meta device is the fake implementation. It works as well on the real device's tensors.
Stack Simulator::run_fake_implementation(const OperatorCall& call) {
  // A graph may be run again, reordered or pruned, and on one rank alone.
  if (talks_to_other_processes(call)) refuse(Refusal::Kind::Unsupported, call, "is a collective");
  if (!call.op.hasKernelForDispatchKey(DispatchKey::Meta)) {
    refuse(Refusal::Kind::Unsupported, call, "has no fake implementation");
  }
  if (!returns_only_tensors(call)) refuse(Refusal::Kind::Unsupported, call, "returns more than tensors");

  findings_.has_foreign_operator = true;
  findings_.effects.is_random = true;
  findings_.effects.can_fail_on_data = true;
  Stack results = call.args;
  try {
    call.op.callBoxedForDispatchKey(DispatchKey::Meta, results);
  } catch (const Refused&) {
    throw;
  } catch (const std::exception& error) {
    throw Refused(Refusal::Kind::Unsupported,
                  "the fake implementation of " + call.op.schema().name() + " failed: " + error.what());
  }
  return map_tensors(without_data(call, results), [&](const at::Tensor& result) {
    if (!result.is_meta() || call.device().is_meta()) return result;
    return make_dataless(plain_meta(result.sizes(), result.strides(), result.scalar_type(), call.device()));
  });
}

// A structured operator's kernel for functionalization runs the meta function and then the out= overload.
// Unlike the kernel for the meta device, it is never overridden from Python.
Stack Simulator::run_meta_function(const OperatorCall& call) {
  Stack stack;
  {
    const NullPointers null_pointers;
    structured_name_ = call.facts->name;
    stack = map_tensors(call.args, [](const at::Tensor& tensor) {
      return is_wrapped_number(tensor) ? tensor : make_dataless(plain_meta(tensor));
    });
    call.op.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional, stack);
  }
  for_each_tensor(stack, forbid_data_access);
  return call.facts->form == Form::InPlace ? call.written_results() : stack;
}

// A kernel that followed a null pointer would crash, so only the few that meta functions need are run.
Stack Simulator::run_within_meta_function(const OperatorCall& call) {
  const OperatorFacts& facts = *call.facts;
  if (facts.form == Form::Out && facts.name == structured_name_) return call.written_results();
  if (facts.form == Form::InPlace && facts.name == "copy") return call.written_results();
  if (std::optional<Stack> tensor = allocate_dataless(call)) return *std::move(tensor);
  if (facts.form == Form::View || facts.name == "_to_copy" || facts.name == "clone" ||
      facts.name == "empty_like" || (facts.returns_data && is_wrapped_number(call.tensor(0)))) {
    return run_own_kernel(call);
  }
  refuse(Refusal::Kind::Unsupported, call, "is called by a meta function");
}

std::optional<Stack> Simulator::run_structured(const OperatorCall& call) {
  const OperatorFacts& facts = *call.facts;
  Stack results;
  if (facts.is_structured) {
    results = run_meta_function(call);
  } else if (facts.form == Form::Out) {
    const std::optional<c10::OperatorHandle> op = functional_overload(call.op);
    if (!op || !facts_of(*op)->is_structured) return std::nullopt;
    const auto inputs = std::ssize(op->schema().arguments());
    const Stack computed =
        run_meta_function({*op, facts_of(*op), {call.args.begin(), call.args.begin() + inputs}});
    results = call.written_results();
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (results[i].toTensor().options().dtype() != computed[i].toTensor().options().dtype())
        return std::nullopt;
    }
    for (std::size_t i = 0; i < results.size(); ++i)
      resize_out(results[i].toTensor(), computed[i].toTensor());
  } else {
    return std::nullopt;
  }
  if (facts.has(kChecksData) || suits_every_kernel(call) || runs_on_single_elements(call, results))
    return results;
  if (footprint(call) <= kSmall) return run_on_scratch(call);
  findings_.effects.can_fail_on_data = true;
  return results;
}

Stack Simulator::run_unstructured(const OperatorCall& call) {
  const OperatorFacts& facts = *call.facts;
  // Made-up indices or masks could fail where the real ones don't, and the result is known anyway.
  if (facts.form == Form::InPlace && facts.has(kChecksData)) return call.written_results();

  const auto estimated = [&](Stack results) {
    findings_.has_estimates |= facts.form != Form::InPlace && !facts.has(kSureLayout);
    return results;
  };
  if (std::optional<Stack> results = apply_shape_rule(call)) return estimated(*std::move(results));
  if (facts.has(kDelegates) || !has_device_kernel(call)) {
    try {
      return without_data(call, run_own_kernel(call));
    } catch (const Refused&) {
      // The values that it wants don't decide its shapes, or its tags would say so. They may be checked.
      findings_.effects.can_fail_on_data = true;
    } catch (const c10::Error& error) {
      if (error.msg().find(kDataNeeded) == std::string::npos) throw;
    }
  }
  if (std::optional<Stack> results = apply_elementwise_rule(call)) {
    // Attention converts its mask with `where`, which lays out its result as any pointwise kernel does.
    const bool is_certain = facts.name == "where" && results->at(0).toTensor().is_contiguous();
    return is_certain ? *std::move(results) : estimated(*std::move(results));
  }

  // A GPU's memory is scarce, and its trials are real launches.
  if (std::optional<Stack> results = call.device().is_cpu() ? std::nullopt : apply_size_rule(call))
    return estimated(*std::move(results));

  const std::int64_t size = footprint(call);
  if (facts.form == Form::InPlace && size > kSmall) {
    findings_.effects.can_fail_on_data = true;
    return call.written_results();
  }
  if (size > kAffordable)
    refuse(Refusal::Kind::Unsupported, call, "has no shape rule and is too large to try");
  try {
    return run_on_scratch(call);
  } catch (const c10::Error&) {
    if (!facts.has(kChecksData)) throw;
    refuse(Refusal::Kind::ReadsData, call, "rejects its arguments, or the values that were made up for them");
  }
}

}  // namespace torchtrace
