#include "infer/recorder.h"

#include <algorithm>
#include <bit>

#include "infer/dataless.h"
#include "torch/symbolic.h"

namespace torchtrace {
namespace {

using ir::Parameter;
using ir::ValueId;
using Kind = Parameter::Kind;

bool same_number(const c10::Scalar& left, const c10::Scalar& right) {
  if (left.type() != right.type()) return false;
  if (!left.isFloatingPoint()) return c10::IValue(left) == c10::IValue(right);
  return std::bit_cast<std::uint64_t>(left.toDouble()) == std::bit_cast<std::uint64_t>(right.toDouble());
}

std::optional<c10::Scalar> number_in(const Parameter& parameter) {
  const c10::IValue& constant = parameter.constant;
  if (parameter.kind != Kind::Constant) return std::nullopt;
  if (constant.isScalar()) return constant.toScalar();
  if (constant.isTensor() && constant.toTensor().defined()) return constant.toTensor().item();
  return std::nullopt;
}

bool same_parameter(const Parameter& left, const Parameter& right) {
  if (left.kind != right.kind || left.size != right.size || left.kind == Kind::FreshTensor) return false;
  if (left.kind == Kind::List) return std::ranges::equal(left.items, right.items, same_parameter);
  const auto left_number = number_in(left);
  const auto right_number = number_in(right);
  if (left_number || right_number)
    return left_number && right_number && same_number(*left_number, *right_number);
  return left.constant.isTensor() ? right.constant.isTensor() : left.constant == right.constant;
}

bool takes_number(const OperatorFacts& facts, const c10::Argument& argument) {
  c10::TypePtr type = argument.type();
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  return type->kind() == c10::TypeKind::NumberType ||
         (type->kind() == c10::TypeKind::FloatType && facts.has(OperatorFacts::kTakesAnyNumber));
}

ir::Instruction::Kind kind_of(const OperatorFacts& facts, bool is_above_autograd) {
  if (is_above_autograd) return ir::Instruction::Kind::Eager;
  return facts.written.empty() ? ir::Instruction::Kind::Compute : ir::Instruction::Kind::Store;
}

Size offset_of(const at::Tensor& tensor) { return to_size(tensor.sym_storage_offset()); }

}  // namespace

Recorder::Recorder(std::span<const at::Tensor> operands, bool is_above_autograd)
    : is_above_autograd_(is_above_autograd) {
  for (const at::Tensor& operand : operands) {
    const TensorMeta meta = operand.defined() ? describe(operand).value_or(TensorMeta()) : TensorMeta();
    const ValueId id =
        function_.add({std::make_shared<TensorMeta>(meta), !operand.defined() || is_wrapped_number(operand)});
    function_.inputs.push_back(id);
    if (operand.defined() && !known_.contains(operand.unsafeGetTensorImpl())) remember(operand, id);
  }
}

void Recorder::remember(const at::Tensor& tensor, ValueId id) {
  std::optional<TensorMeta> meta = describe(tensor);
  if (!meta) return give_up();
  known_.insert_or_assign(
      tensor.unsafeGetTensorImpl(),
      Known{decltype(Known::tensor)(tensor.getIntrusivePtr()), id, *std::move(meta), offset_of(tensor)});
}

void Recorder::recognise_alias(const at::Tensor& tensor) {
  if (aliased_.empty() || known_.contains(tensor.unsafeGetTensorImpl()) || !tensor.has_storage()) return;
  for (std::size_t i = 0; i < aliased_.size(); ++i) {
    const at::Tensor& operand = aliased_[i];
    if (uses_storage(operand, tensor.storage()) && plain_meta(operand) == plain_meta(tensor) &&
        offset_of(operand) == offset_of(tensor)) {
      return remember(tensor, function_.inputs[i]);
    }
  }
}

std::optional<ValueId> Recorder::value_of(const at::Tensor& tensor) {
  recognise_alias(tensor);
  const auto found = known_.find(tensor.unsafeGetTensorImpl());
  if (found == known_.end()) return std::nullopt;
  Known& known = found->second;
  std::optional<TensorMeta> now = describe(tensor);
  if (!now || is_wrapped_number(tensor)) return std::nullopt;
  if (is_above_autograd_ && now->is_leaf && now->requires_grad != known.meta.requires_grad) {
    // The bindings set this flag directly, as for torch.ones(2, requires_grad=True).
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::requires_grad_", "");
    const ir::Call call{op, facts_of(op), {{.kind = Kind::Operand}, {.constant = now->requires_grad}}};
    function_.instructions.push_back(
        {ir::Instruction::Kind::Eager, std::make_shared<ir::Call>(call), {known.id}, {-1}});
  }
  // Autograd updates these by itself: after the kernel, and in a view when its base is written.
  known.meta.requires_grad = now->requires_grad;
  known.meta.is_leaf = now->is_leaf;
  if (*now != known.meta || offset_of(tensor) != known.offset) return std::nullopt;
  return known.id;
}

Parameter Recorder::parameter_for(const c10::IValue& value, const OperatorCall& call,
                                  ir::ValueIds& operands) {
  if (value.isTensorList() || value.isOptionalTensorList() || value.isSymIntList()) {
    std::vector<Parameter> items;
    for (const c10::IValue& item : value.toListRef()) items.push_back(parameter_for(item, call, operands));
    return Parameter::list_of(value.toList().elementType(), std::move(items));
  }
  if (value.isSymInt()) {
    const Size size = size_in(value);
    return size.is_constant() ? Parameter{.constant = size.hint()}
                              : Parameter{.kind = Kind::Size, .size = size};
  }
  if (value.isStorage() || value.isSymBool()) give_up();
  if (!is_given(value)) return {.constant = value};

  const at::Tensor& tensor = value.toTensor();
  if (const std::optional<ValueId> id = value_of(tensor)) {
    operands.push_back(*id);
    return {.kind = Kind::Operand};
  }
  if (const auto number = known_.find(tensor.unsafeGetTensorImpl());
      number != known_.end() && function_.values[number->second.id].is_number) {
    if (!call.facts->has(OperatorFacts::kElementwise) || !is_wrapped_number(tensor)) give_up();
    operands.push_back(number->second.id);
    return {.kind = Kind::WrappedNumber};
  }
  if (!is_dataless(tensor) && is_wrapped_number(tensor)) return {.constant = value};
  const bool is_literal = !is_dataless(tensor) && (call.facts->name == "lift_fresh" || tensor.dim() == 0);
  if (!is_literal) give_up();
  return is_literal ? Parameter{.kind = Kind::FreshTensor, .constant = value} : Parameter{};
}

ValueId Recorder::define(const at::Tensor& tensor, const OperatorCall& call) {
  if (!tensor.defined() || known_.contains(tensor.unsafeGetTensorImpl())) return -1;
  ir::Value value{std::make_shared<TensorMeta>(describe(tensor).value_or(TensorMeta()))};
  for_each_tensor(call.args, [&](const at::Tensor& argument) {
    const auto found = known_.find(argument.unsafeGetTensorImpl());
    if (found == known_.end() || value.base >= 0 || !uses_storage(argument, tensor.storage())) return;
    value.base = found->second.id;
    value.offset = offset_of(tensor) - offset_of(argument);
    if (!is_above_autograd_) function_.instructions.back().kind = ir::Instruction::Kind::View;
  });
  const ValueId id = function_.add(std::move(value));
  remember(tensor, id);
  return id;
}

void Recorder::begin(const OperatorCall& call, c10::DispatchKeySet skipped_keys, bool is_cached_cast) {
  if (!is_faithful_) return;
  ir::Instruction instruction{kind_of(*call.facts, is_above_autograd_)};
  std::vector<Parameter> parameters;
  parameters.reserve(call.args.size());
  for (const c10::IValue& value : call.args)
    parameters.push_back(parameter_for(value, call, instruction.operands));
  instruction.call = std::make_shared<ir::Call>(
      ir::Call{call.op, call.facts, std::move(parameters), skipped_keys, is_cached_cast});
  function_.instructions.push_back(std::move(instruction));
}

void Recorder::end(const OperatorCall& call, const Stack& results, bool has_effect) {
  if (!is_faithful_) return;
  for_each_tensor(call.args, [&](const at::Tensor& tensor) {
    const auto found = known_.find(tensor.unsafeGetTensorImpl());
    if (found != known_.end()) remember(tensor, found->second.id);
  });
  ir::Instruction& instruction = function_.instructions.back();
  instruction.has_effect = has_effect;
  bool is_question = !results.empty();
  for (const c10::IValue& result : results) {
    if (result.isTensor()) instruction.results.push_back(define(result.toTensor(), call));
    if (result.isTensorList()) {
      for (const c10::IValue& item : result.toListRef())
        instruction.results.push_back(define(item.toTensor(), call));
    }
    is_question &= !result.isTensor() && !result.isTensorList();
  }
  // Its answer followed from metadata, and is already part of the calls that come after.
  if (is_question) function_.instructions.pop_back();
}

std::optional<ir::Function> Recorder::finish(std::span<const at::Tensor> operands,
                                             std::span<const at::Tensor> results) {
  if (!is_faithful_) return std::nullopt;
  for (const at::Tensor& operand : operands) {
    if (operand.defined() && !is_wrapped_number(operand) && !value_of(operand)) return std::nullopt;
  }
  for (const at::Tensor& result : results) {
    const std::optional<ValueId> id = value_of(result);
    if (!id) return std::nullopt;
    function_.outputs.push_back(*id);
  }
  return std::move(function_);
}

bool generalize(ir::Function& function, const ir::Function& other, ValueId input, const c10::Scalar& value,
                const c10::Scalar& other_value) {
  if (function.instructions.size() != other.instructions.size() || function.outputs != other.outputs)
    return false;
  bool is_used = false;
  for (std::size_t position = 0; position < function.instructions.size(); ++position) {
    ir::Instruction& instruction = function.instructions[position];
    ir::Call call = *instruction.call;
    const ir::Call& other_call = *other.instructions[position].call;
    if (call.op != other_call.op) return false;
    int operands_before = 0;
    for (std::size_t i = 0; i < call.parameters.size();
         operands_before += call.parameters[i++].operand_count()) {
      Parameter& parameter = call.parameters[i];
      const Parameter& counterpart = other_call.parameters[i];
      const bool is_other_number = parameter.operand_count() > 0 && counterpart.kind == Kind::Constant;
      if (is_other_number || same_parameter(parameter, counterpart)) continue;

      const auto number = number_in(parameter);
      const auto other_number = number_in(counterpart);
      const bool is_wrapped = parameter.constant.isTensor();
      if (!number || !other_number || !same_number(*number, value) ||
          !same_number(*other_number, other_value) || !call.facts->takes_any_number() ||
          !(is_wrapped || takes_number(*call.facts, call.op.schema().arguments()[i]))) {
        return false;
      }
      parameter = {.kind = is_wrapped ? Kind::WrappedNumber : Kind::Operand};
      instruction.operands.insert(instruction.operands.begin() + operands_before, input);
      is_used = true;
    }
    instruction.call = std::make_shared<ir::Call>(std::move(call));
  }
  return is_used;
}

}  // namespace torchtrace
