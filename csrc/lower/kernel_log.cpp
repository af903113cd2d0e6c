#include "lower/kernel_log.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <stdexcept>

#include "infer/probe_keys.h"

namespace torchtrace {
namespace {

OperatorCall call_instead(const char* name, Stack args) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  return {op, facts_of(op), std::move(args)};
}

// The operators that its kernel calls are not logged.
Stack run_unlogged(const OperatorCall& call) {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.included_ = keys.included_.remove(kBelowAutograd).remove(c10::DispatchKey::Functionalize);
  const c10::impl::ForceDispatchKeyGuard unlogged(keys);
  Stack stack = call.args;
  call.op.callBoxed(stack);
  return stack;
}

bool has_data_dependent_shape(const OperatorCall& call) {
  if (call.op.schema().name() == "aten::index") {
    bool has_mask = false;
    for_each_tensor(call.args[1], [&](const at::Tensor& index) { has_mask |= index.itemsize() == 1; });
    return has_mask;
  }
  const c10::IValue* size = call.named("output_size");
  return call.op.hasTag(at::Tag::dynamic_output_shape) && (size == nullptr || size->isNone());
}

}  // namespace

void KernelLog::handle(OperatorCall call, Stack& stack) {
  // Functionalization tries calls on the meta device, hidden from Python, to learn their strides.
  const bool is_trial =
      c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Python) && call.device().is_meta();
  // All of these have had their turn.
  const c10::impl::ExcludeDispatchKeyGuard below(
      (c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset)
          .add(c10::DispatchKey::Functionalize));
  for (c10::IValue& result : is_trial ? run_unlogged(call) : run(std::move(call)))
    stack.push_back(std::move(result));
}

Stack KernelLog::run(OperatorCall call) {
  if (const auto step = is_backward_ ? torch::autograd::get_current_node() : nullptr) {
    const auto after = std::ranges::upper_bound(first_steps_, step->sequence_nr());
    if (after != first_steps_.begin() && after != first_steps_.end())
      node_ = static_cast<int>(after - first_steps_.begin()) - 1;
  }
  const std::string& name = call.op.schema().name();
  if (name == "aten::detach" && drops_detach_) {
    Stack results = run_unlogged(call);
    bind(results[0].toTensor(), value_of(call.tensor(0)));
    return results;
  }
  // Each run needs a tensor of its own.
  if (name == "aten::lift_fresh") return record(call_instead("aten::lift_fresh_copy", std::move(call.args)));
  // In inference mode these arrive whole, and would hide one of the next three.
  if (name == "aten::batch_norm" || name == "aten::_batch_norm_impl_index" || name == "aten::instance_norm") {
    call.op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, call.args);
    return std::move(call.args);
  }
  require_pure(call);
  // In training these update their running statistics, though their schemas don't say so.
  const bool is_batch_norm = name == "aten::native_batch_norm" || name == "aten::cudnn_batch_norm" ||
                             name == "aten::miopen_batch_norm";
  if (is_batch_norm && call.args[5].toBool() && is_given(call.args[3]))
    return run_batch_norm(std::move(call));
  return record(call);
}

// Later operators read the new statistics. Their values play no part, so nothing is written.
Stack KernelLog::run_batch_norm(OperatorCall call) {
  constexpr int kStatistics[] = {3, 4};  // among the arguments, and among the functional form's results
  Stack results = record(call_instead("aten::_native_batch_norm_legit_functional", call.args));
  for (const int index : kStatistics) {
    const ir::ValueId old = value_of(call.tensor(index));
    if (graph_.function.values[old].base >= 0) fail("batch norm updates running statistics that are a view");
    bind(call.tensor(index), value_of(results[index].toTensor()));
    call.args[index] = c10::IValue();
  }
  results.resize(3);
  return call.op.schema().name() == "aten::native_batch_norm" ? results : record(call);
}

void KernelLog::require_pure(const OperatorCall& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  const auto name = [&] {
    std::string text =
        schema.name() + "." + (schema.overload_name().empty() ? "default" : schema.overload_name());
    return text.replace(text.find("::"), 2, ".");
  };
  if (schema.is_mutable())
    fail(name() + " writes to its arguments, and PyTorch has no functional form of it");
  if (call.op.hasTag(at::Tag::data_dependent_output)) fail(name() + " reads a tensor's data into Python");
  // A checkpoint rewinds the generator before it recomputes, and no operator shows that.
  if (is_backward_ && c10::GradMode::is_enabled() && call.facts->is_random)
    fail("the backward pass recomputes " + name() + ", which draws random numbers");
  if (has_data_dependent_shape(call)) fail("the shape of " + name() + " depends on a tensor's data");
}

Stack KernelLog::record(const OperatorCall& call) {
  using Form = OperatorFacts::Form;
  // A random operator moves the generator on, as it does in eager.
  ir::Instruction instruction{
      .node = node_,
      .has_effect = call.facts->form == Form::Check || call.op.hasTag(at::Tag::nondeterministic_seeded)};
  std::vector<ir::Parameter> parameters;
  for (const c10::IValue& value : call.args) parameters.push_back(parameter_for(value, instruction.operands));
  const bool is_view = call.facts->form == Form::View && !parameters.empty() &&
                       parameters[0].kind == ir::Parameter::Kind::Operand;
  if (is_view) instruction.kind = ir::Instruction::Kind::View;
  instruction.call = std::make_shared<ir::Call>(ir::Call{call.op, call.facts, std::move(parameters)});

  Stack results = run_unlogged(call);
  Stack returned = map_tensors(results, [](const at::Tensor&) { return at::Tensor(); });
  graph_.notes[instruction.call] = {std::move(returned), is_backward_};
  Stack copies = results;
  ir::pop_results(copies, [&](const c10::IValue& result) {
    const ir::ValueId base = is_view ? instruction.operands[0] : -1;
    instruction.results.push_back(is_given(result) ? define(result.toTensor(), base) : -1);
  });
  graph_.function.instructions.push_back(std::move(instruction));
  return results;
}

ir::Parameter KernelLog::parameter_for(const c10::IValue& value, ir::ValueIds& operands) {
  if (value.isTensorList() || value.isOptionalTensorList()) {
    std::vector<ir::Parameter> items;
    for (const c10::IValue& item : value.toListRef()) items.push_back(parameter_for(item, operands));
    return ir::Parameter::list_of(value.toList().elementType(), std::move(items));
  }
  if (!is_given(value) || is_wrapped_number(value.toTensor())) return {.constant = value};
  operands.push_back(value_of(value.toTensor()));
  return {.kind = ir::Parameter::Kind::Operand};
}

ir::ValueId KernelLog::define(const at::Tensor& tensor, ir::ValueId base) {
  const std::int64_t offset = tensor.storage_offset();
  const ir::ValueId id = graph_.function.add({.meta = std::make_shared<TensorMeta>(plain_meta(tensor)),
                                              .base = base,
                                              .offset = base < 0 ? 0 : offset - graph_.offsets[base]});
  graph_.offsets.push_back(offset);
  // An operator that returns its operand leaves it the value that it was.
  if (tensors_.contains(tensor.unsafeGetTensorImpl())) return id;
  bind(tensor, id);
  if (base < 0 && tensor.has_storage()) {
    const c10::Storage& storage = tensor.storage();
    computed_.try_emplace(storage.unsafeGetStorageImpl(), KnownStorage{storage.getWeakStorageImpl(), id});
  }
  return id;
}

void KernelLog::bind(const at::Tensor& tensor, ir::ValueId id) {
  tensors_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                            KnownTensor{decltype(KnownTensor::tensor)(tensor.getIntrusivePtr()), id});
}

ir::ValueId KernelLog::add_like(ir::ValueId like, ir::ValueId base) {
  graph_.offsets.push_back(graph_.offsets[like]);
  return graph_.function.add({.meta = graph_.function.values[like].meta,
                              .base = base,
                              .offset = base < 0 ? 0 : graph_.offsets[like] - graph_.offsets[base]});
}

ir::ValueId KernelLog::add_input(const at::Tensor& tensor) {
  ir::Function& function = graph_.function;
  const bool is_tensor = tensor.defined();
  const ir::ValueId id = function.add(is_tensor ? ir::Value{std::make_shared<TensorMeta>(plain_meta(tensor))}
                                                : ir::Value::number(c10::ScalarType::Undefined));
  graph_.offsets.push_back(is_tensor ? tensor.storage_offset() : 0);
  function.inputs.push_back(id);
  if (is_tensor) bind(tensor, id);
  return id;
}

ir::ValueId KernelLog::value_of(const at::Tensor& tensor) {
  if (const auto found = tensors_.find(tensor.unsafeGetTensorImpl()); found != tensors_.end())
    return found->second.id;
  // `.data` and autograd's saved results are aliases that no operator makes. They must not become constants.
  const auto owner = computed_.find(tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr);
  if (owner != computed_.end()) {
    const ir::ValueId id = owner->second.id;
    const TensorMeta& meta = graph_.function.meta(id);
    if (tensor.sizes() != c10::IntArrayRef(meta.sizes) ||
        tensor.strides() != c10::IntArrayRef(meta.strides) || tensor.scalar_type() != dtype_of(meta) ||
        tensor.storage_offset() != graph_.offsets[id]) {
      fail("it uses a view that no operator made");
    }
    return id;
  }
  graph_.constants.push_back({add_input(tensor), tensor});
  return graph_.constants.back().id;
}

void KernelLog::enter_node(int node) {
  node_ = node;
  first_steps_.resize(node + 1, at::sequence_number::peek());
}

void KernelLog::enter_backward() {
  is_backward_ = true;
  first_steps_.push_back(at::sequence_number::peek());
}

void KernelLog::fail(const std::string& reason) {
  if (!failure_) failure_ = Failure{reason, node_};
  throw std::runtime_error(reason);
}

}  // namespace torchtrace
