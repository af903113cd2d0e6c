#include "infer/recorder.h"

#include <algorithm>
#include <bit>
#include <string_view>

#include "infer/dataless.h"

namespace torchtrace {
namespace {

using Kind = Parameter::Kind;

void release_temporaries(Program& program, int operand_count) {
  std::vector<std::size_t> last_use(program.slots.size());
  for (std::size_t position = 0; position < program.calls.size(); ++position) {
    for_each_slot(program.calls[position].parameters,
                  [&](const Parameter& used) { last_use[used.slot] = position; });
    for (const int slot : program.calls[position].results) {
      if (slot >= 0) last_use[slot] = position;
    }
  }
  for (int slot = operand_count; slot < std::ssize(program.slots); ++slot) {
    if (std::ranges::count(program.results, slot) == 0)
      program.calls[last_use[slot]].released.push_back(slot);
  }
}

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
  if (left.kind != right.kind || left.slot != right.slot || left.kind == Kind::FreshTensor) return false;
  if (left.kind == Kind::List) return std::ranges::equal(left.items, right.items, same_parameter);
  const auto left_number = number_in(left);
  const auto right_number = number_in(right);
  if (left_number || right_number)
    return left_number && right_number && same_number(*left_number, *right_number);
  return left.constant.isTensor() ? right.constant.isTensor() : left.constant == right.constant;
}

bool takes_scalar(const c10::Argument& argument) {
  c10::TypePtr type = argument.type();
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  return type->kind() == c10::TypeKind::NumberType;
}

// Whether the value of a scalar argument leaves the results' metadata alone.
bool is_arithmetic(const c10::OperatorHandle& op) {
  constexpr std::string_view kUntagged[] = {
      "clip",          "divide",   "float_power", "full",  "full_like", "multiply", "new_full",
      "scalar_tensor", "subtract", "true_divide", "where", "__and__",   "__or__",   "__xor__"};
  const auto facts = facts_of(op);
  return facts->is_elementwise || std::ranges::count(kUntagged, facts->name) > 0;
}

}  // namespace

Recorder::Recorder(std::span<const at::Tensor> operands, bool is_above_autograd)
    : is_above_autograd_(is_above_autograd) {
  for (const at::Tensor& operand : operands) {
    const int slot = static_cast<int>(program_.slots.size());
    program_.slots.push_back({operand.defined() ? describe(operand).value_or(TensorMeta()) : TensorMeta()});
    if (operand.defined() && !known_.contains(operand.unsafeGetTensorImpl())) remember(operand, slot);
  }
}

void Recorder::remember(const at::Tensor& tensor, int slot) {
  std::optional<TensorMeta> meta = describe(tensor);
  if (!meta) return give_up();
  known_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                          Known{decltype(Known::tensor)(tensor.getIntrusivePtr()), slot, *std::move(meta),
                                tensor.storage_offset()});
}

std::optional<int> Recorder::slot_of(const at::Tensor& tensor) {
  const auto found = known_.find(tensor.unsafeGetTensorImpl());
  if (found == known_.end()) return std::nullopt;
  Known& known = found->second;
  std::optional<TensorMeta> now = describe(tensor);
  if (!now || is_wrapped_number(tensor)) return std::nullopt;
  if (is_above_autograd_ && now->is_leaf && now->requires_grad != known.meta.requires_grad) {
    // The bindings set this flag directly, as for torch.ones(2, requires_grad=True).
    program_.calls.push_back(
        {.op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::requires_grad_", ""),
         .parameters = {{.kind = Kind::Slot, .slot = known.slot}, {.constant = now->requires_grad}},
         .results = {-1}});
  }
  // Autograd updates these by itself: after the kernel, and in a view when its base is written.
  known.meta.requires_grad = now->requires_grad;
  known.meta.is_leaf = now->is_leaf;
  if (*now != known.meta || tensor.storage_offset() != known.offset) return std::nullopt;
  return known.slot;
}

Parameter Recorder::parameter_for(const c10::IValue& value, const OperatorCall& call) {
  if (value.isTensorList() || value.isOptionalTensorList()) {
    Parameter list{.kind = Kind::List, .constant = c10::impl::GenericList(value.toList().elementType())};
    for (const c10::IValue& item : value.toListRef()) list.items.push_back(parameter_for(item, call));
    return list;
  }
  if (value.isStorage()) give_up();
  if (!value.isTensor() || !value.toTensor().defined()) return {.constant = value};

  const at::Tensor& tensor = value.toTensor();
  if (const std::optional<int> slot = slot_of(tensor)) return {.kind = Kind::Slot, .slot = *slot};
  if (!is_dataless(tensor) && is_wrapped_number(tensor)) return {.constant = value};
  const bool is_literal = !is_dataless(tensor) && (call.facts->name == "lift_fresh" || tensor.dim() == 0);
  if (!is_literal) give_up();
  return is_literal ? Parameter{.kind = Kind::FreshTensor, .constant = value} : Parameter{};
}

int Recorder::define(const at::Tensor& tensor, const OperatorCall& call) {
  if (!tensor.defined() || known_.contains(tensor.unsafeGetTensorImpl())) return -1;
  Layout layout{describe(tensor).value_or(TensorMeta())};
  for_each_tensor(call.args, [&](const at::Tensor& argument) {
    const auto found = known_.find(argument.unsafeGetTensorImpl());
    if (found == known_.end() || !uses_storage(argument, tensor.storage())) return;
    layout.base = found->second.slot;
    layout.offset = tensor.storage_offset() - argument.storage_offset();
  });
  const int slot = static_cast<int>(program_.slots.size());
  program_.slots.push_back(std::move(layout));
  remember(tensor, slot);
  return slot;
}

void Recorder::begin(const OperatorCall& call, c10::DispatchKeySet skipped_keys) {
  if (!is_faithful_) return;
  std::vector<Parameter> parameters;
  parameters.reserve(call.args.size());
  for (const c10::IValue& value : call.args) parameters.push_back(parameter_for(value, call));
  program_.calls.push_back({call.op, std::move(parameters), skipped_keys});
}

void Recorder::end(const OperatorCall& call, const Stack& results) {
  if (!is_faithful_) return;
  for_each_tensor(call.args, [&](const at::Tensor& tensor) {
    const auto found = known_.find(tensor.unsafeGetTensorImpl());
    if (found != known_.end()) remember(tensor, found->second.slot);
  });
  std::vector<int>& slots = program_.calls.back().results;
  bool is_question = !results.empty();
  for (const c10::IValue& result : results) {
    if (result.isTensor()) slots.push_back(define(result.toTensor(), call));
    if (result.isTensorList()) {
      for (const c10::IValue& item : result.toListRef()) slots.push_back(define(item.toTensor(), call));
    }
    is_question &= !result.isTensor() && !result.isTensorList();
  }
  // Its answer followed from metadata, and is already part of the calls that come after.
  if (is_question) program_.calls.pop_back();
}

std::optional<Program> Recorder::finish(std::span<const at::Tensor> operands,
                                        std::span<const at::Tensor> results) {
  if (!is_faithful_) return std::nullopt;
  for (const at::Tensor& operand : operands) {
    if (operand.defined() && !slot_of(operand)) return std::nullopt;
  }
  for (const at::Tensor& result : results) {
    const std::optional<int> slot = slot_of(result);
    if (!slot) return std::nullopt;
    program_.results.push_back(*slot);
  }
  release_temporaries(program_, static_cast<int>(operands.size()));
  return std::move(program_);
}

bool generalize(Program& program, const Program& other, int operand, const c10::Scalar& value,
                const c10::Scalar& other_value) {
  if (program.calls.size() != other.calls.size() || program.results != other.results) return false;
  program.slots[operand] = {.meta = plain_meta({}, {}, value.type(), c10::kCPU), .is_number = true};
  bool is_used = false;
  for (std::size_t position = 0; position < program.calls.size(); ++position) {
    AtenCall& call = program.calls[position];
    if (call.op != other.calls[position].op) return false;
    for (std::size_t i = 0; i < call.parameters.size(); ++i) {
      Parameter& parameter = call.parameters[i];
      const Parameter& counterpart = other.calls[position].parameters[i];
      const bool is_other_number = parameter.slot >= 0 && counterpart.kind == Kind::Constant;
      if (is_other_number || same_parameter(parameter, counterpart)) continue;

      const auto number = number_in(parameter);
      const auto other_number = number_in(counterpart);
      const bool is_wrapped = parameter.constant.isTensor();
      if (!number || !other_number || !same_number(*number, value) ||
          !same_number(*other_number, other_value) || !is_arithmetic(call.op) ||
          !(is_wrapped || takes_scalar(call.op.schema().arguments()[i]))) {
        return false;
      }
      parameter = {.kind = is_wrapped ? Kind::WrappedNumber : Kind::Slot, .slot = operand};
      is_used = true;
    }
  }
  return is_used;
}

}  // namespace torchtrace
