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

struct OperatorCall;

// The sizes of each result; the last stand for those of any further results too. Empty if a rule has none.
using ResultSizes = std::vector<Sizes>;
using SizeRule = ResultSizes (*)(const OperatorCall&);

struct View {
  Sizes sizes;
  Sizes strides;
  Size offset;
};
using Views = std::vector<View>;
using ViewRule = Views (*)(const OperatorCall&);

// What an operator's schema, its tags and its row in the table say.
struct OperatorFacts {
  enum class Form : std::uint8_t {
    Functional,
    View,     // returns views, or changes how its argument views memory
    InPlace,  // writes to its arguments and returns the first, or nothing
    Out,      // writes its results to out= arguments, resizing them
    Check,    // returns nothing and writes nothing
  };

  enum Trait : std::uint16_t {
    kElementwise = 1 << 0,     // each element of its results follows from those in the same place
    kTakesAnyNumber = 1 << 1,  // no Scalar's value decides its results' metadata; elementwise ones neither
    kChecksData = 1 << 2,      // it raises for some values
    kDynamicShape = 1 << 3,    // its results' sizes depend on data
    kSeesStorage = 1 << 4,    // it looks at where its argument lies in its storage, and at what else is there
    kDelegates = 1 << 5,      // its kernel for each device only calls other operators
    kNotStructured = 1 << 6,  // it looks so, but has no meta function, or one that overlooks channels-last
    kOnMiniatures = 1 << 7,   // its kernel gives the right layout for tiny operands and the same arguments
    kKeptWhole = 1 << 8,      // it is made of other operators, by code that can't compute with symbols
    kAssertsOnDevice = 1 << 9,  // on a GPU its kernel checks the data, and the host raises nothing
    kWholeOnGpu = 1 << 10,      // it is made of other operators, which there return more than tensors
    kSureLayout = 1 << 11,      // it has one kernel at all sizes, so miniatures leave no doubt of its layout
    kWorksOnHost = 1 << 12,     // beside launching kernels, so a CUDA graph can't stand in for it
  };

  std::string name;  // "add" for add.Tensor, add_.Scalar and add.out
  Form form = Form::Functional;
  std::vector<int> written;    // the arguments whose data it changes
  bool is_aten = false;        // or one of our own that has a row
  bool is_known = false;       // it has a row, or is tagged as pointwise
  bool is_structured = false;  // has a C++ meta function, apart from its kernel
  bool is_random = false;
  bool returns_data = false;  // as item() does
  unsigned traits = 0;
  SizeRule sizes = nullptr;
  ViewRule views = nullptr;

  bool has(Trait trait) const { return (traits & trait) != 0; }
  bool takes_any_number() const { return has(kElementwise) || has(kTakesAnyNumber); }
};

// May be called without the GIL.
std::shared_ptr<const OperatorFacts> facts_of(const c10::OperatorHandle& op);

// The overload that takes the same arguments but for the out= ones.
std::optional<c10::OperatorHandle> functional_overload(const c10::OperatorHandle& out_op);

// Its inverse, for a structured operator: the overload that writes into tensors passed after the arguments.
std::optional<c10::OperatorHandle> out_overload(const c10::OperatorHandle& op);

// Of an argument that is an optional tensor.
inline bool is_given(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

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
  // Whether it raises for some values.
  bool checks_data() const {
    return facts->has(OperatorFacts::kChecksData) &&
           !(facts->has(OperatorFacts::kAssertsOnDevice) && device().is_cuda());
  }
  // The results of an InPlace or Out call.
  Stack written_results() const;
};

}  // namespace torchtrace
