#include "infer/lowering.h"

#include <ATen/EmptyTensor.h>

namespace torchtrace {
namespace {

template <typename Number>
at::Tensor wrapped_number(Number number) {
  at::Tensor tensor = at::detail::empty_cpu({}, c10::CppTypeToScalarType<Number>::value);
  *static_cast<Number*>(tensor.mutable_data_ptr()) = number;
  tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

c10::IValue argument_for(const Parameter& parameter, c10::function_ref<c10::IValue(int)> value_of) {
  switch (parameter.kind) {
    case Parameter::Kind::Constant: return parameter.constant;
    case Parameter::Kind::Slot: return value_of(parameter.slot);
    case Parameter::Kind::FreshTensor: return parameter.constant.toTensor().clone();
    case Parameter::Kind::WrappedNumber: {
      const c10::IValue number = value_of(parameter.slot);
      if (number.isBool()) return wrapped_number(number.toBool());
      return number.isInt() ? wrapped_number(number.toInt()) : wrapped_number(number.toDouble());
    }
    case Parameter::Kind::List: break;
  }
  c10::impl::GenericList list(parameter.constant.toList().elementType());
  list.reserve(parameter.items.size());
  for (const Parameter& item : parameter.items) list.push_back(argument_for(item, value_of));
  return list;
}

}  // namespace

void push_arguments(const AtenCall& call, c10::function_ref<c10::IValue(int slot)> value_of, Stack& stack) {
  for (const Parameter& parameter : call.parameters) stack.push_back(argument_for(parameter, value_of));
}

void replay(const AtenCall& call, const int* slots, c10::IValue* registers, Stack& stack) {
  push_arguments(call, [&](int slot) { return registers[slots[slot]]; }, stack);
  if (call.skipped_keys.empty()) {
    call.op.callBoxed(stack);
  } else {
    const c10::impl::ExcludeDispatchKeyGuard skip(call.skipped_keys);
    call.op.callBoxed(stack);
  }
  std::size_t count = 0;
  pop_results(stack, [&](c10::IValue tensor) {
    const int slot = call.results.at(count++);
    if (slot >= 0) registers[slots[slot]] = std::move(tensor);
  });
}

}  // namespace torchtrace
