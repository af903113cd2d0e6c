#include "ir/call.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>

namespace torchtrace::ir {
namespace {

template <typename Number>
at::Tensor wrapped(Number number) {
  at::Tensor tensor = at::detail::empty_cpu({}, c10::CppTypeToScalarType<Number>::value);
  *static_cast<Number*>(tensor.mutable_data_ptr()) = number;
  tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

c10::IValue argument_for(const Parameter& parameter, c10::function_ref<c10::IValue()> next_operand,
                         SymbolValues symbols) {
  switch (parameter.kind) {
    case Parameter::Kind::Constant: return parameter.constant;
    case Parameter::Kind::Operand: return next_operand();
    case Parameter::Kind::WrappedNumber: return wrapped_number(next_operand());
    case Parameter::Kind::Size: return parameter.size.at(symbols);
    case Parameter::Kind::FreshTensor: return parameter.constant.toTensor().clone();
    case Parameter::Kind::List: break;
  }
  c10::impl::GenericList list(parameter.constant.toList().elementType());
  list.reserve(parameter.items.size());
  for (const Parameter& item : parameter.items) list.push_back(argument_for(item, next_operand, symbols));
  return list;
}

}  // namespace

Parameter Parameter::list_of(const c10::TypePtr& element_type, std::vector<Parameter> items) {
  const bool holds_ints = element_type->kind() == c10::TypeKind::SymIntType;
  c10::impl::GenericList list(holds_ints ? c10::TypePtr(c10::IntType::get()) : element_type);
  if (std::ranges::count(items, Kind::Constant, &Parameter::kind) < std::ssize(items))
    return {.kind = Kind::List, .constant = list, .items = std::move(items)};
  for (const Parameter& item : items) list.push_back(item.constant);
  return {.constant = list};
}

int Parameter::operand_count() const {
  int count = kind == Kind::Operand || kind == Kind::WrappedNumber ? 1 : 0;
  for (const Parameter& item : items) count += item.operand_count();
  return count;
}

at::Tensor wrapped_number(const c10::IValue& number) {
  if (number.isBool()) return wrapped(number.toBool());
  return number.isInt() ? wrapped(number.toInt()) : wrapped(number.toDouble());
}

void push_arguments(const Call& call, c10::function_ref<c10::IValue()> next_operand, SymbolValues symbols,
                    Stack& stack) {
  for (const Parameter& parameter : call.parameters)
    stack.push_back(argument_for(parameter, next_operand, symbols));
}

}  // namespace torchtrace::ir
