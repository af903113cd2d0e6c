// What kind of thing a dispatcher operator is, and one call of it.
#pragma once

#include "torch/aten.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace torchtrace {

using Stack = std::vector<c10::IValue>;

struct OperatorFacts {
  enum class Form : std::uint8_t {
    Functional,
    View,     // returns views, or changes how its argument views memory
    InPlace,  // writes to its arguments and returns the first, or nothing
    Out,      // writes its results to out= arguments, resizing them
    Check,    // returns nothing and writes nothing
  };

  std::string name;  // "add" for add.Tensor, add_.Scalar and add.out
  Form form = Form::Functional;
  std::vector<int> written;  // the arguments whose data it changes
  bool is_aten = false;
  bool is_structured = false;   // has a C++ meta function, apart from its kernel
  bool is_elementwise = false;  // its results have the broadcast shape of its arguments
  bool is_random = false;
  bool returns_data = false;  // as item() does
  bool has_dynamic_shape = false;
  bool checks_data = false;  // raises for some values
  bool delegates = false;    // its kernel for each device only calls other operators
};

// May be called without the GIL.
std::shared_ptr<const OperatorFacts> facts_of(const c10::OperatorHandle& op);

// The overload that takes the same arguments but for the out= ones.
std::optional<c10::OperatorHandle> functional_overload(const c10::OperatorHandle& out_op);

// Its inverse, for a structured operator: the overload that writes into tensors passed after the arguments.
std::optional<c10::OperatorHandle> out_overload(const c10::OperatorHandle& op);

// Calls visit(const at::Tensor&) for each defined tensor in the value, left to right.
template <typename Visit>
void for_each_tensor(const c10::IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}
template <typename Visit>
void for_each_tensor(const Stack& values, Visit&& visit) {
  for (const c10::IValue& value : values) for_each_tensor(value, visit);
}

// A copy of the values with each defined tensor replaced.
Stack map_tensors(const Stack& values, c10::function_ref<at::Tensor(const at::Tensor&)> replace);

struct OperatorCall {
  c10::OperatorHandle op;
  std::shared_ptr<const OperatorFacts> facts;
  Stack args;

  const at::Tensor& tensor(int index) const { return args[index].toTensor(); }
  // Null if the schema has no argument of that name.
  const c10::IValue* named(std::string_view name) const;
  // Where it runs: the device asked for, or that of its tensors, which may be mixed with CPU scalars.
  c10::Device device() const;
  // The results of an InPlace or Out call.
  Stack written_results() const;
};

}  // namespace torchtrace
