// The two ways in which tracing an instruction can end early.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "trace/values/values.h"

namespace torchtrace {

enum class Reason : std::uint8_t {
  Requested,
  Disabled,
  KeptOut,
  OwnOptions,
  Backward,
  BranchOnTensor,
  TensorData,
  RandomNumber,
  DataDependentShape,
  TensorOperation,
  OperationRaises,
  UnknownCall,
  FirstUse,
  OutsideIterator,
  InspectsFrame,
  CannotRebuild,
  Lifetime,
  SharedState,
  SharedCounter,
  SharedGradient,
  Unsupported,
  Watched,
  Limit,
};

const char* summary_of(Reason reason);
// What the user can do about it.
const char* hint_for(Reason reason);

// The tracer can't follow the program past this point.
struct GraphBreak {
  Reason reason;
  std::string detail;

  std::string text() const { return summary_of(reason) + (detail.empty() ? "" : ": " + detail); }
};

[[noreturn]] inline void graph_break(Reason reason, std::string detail = "") {
  throw GraphBreak{reason, std::move(detail)};
}
[[noreturn]] inline void unsupported(std::string what) { graph_break(Reason::Unsupported, std::move(what)); }

// The traced program raised; its own handlers run symbolically.
struct TracedException {
  Value* exception;
};

template <typename T>
T* require(Value* value) {
  T* result = as<T>(value);
  if (result == nullptr && as<Late>(value) != nullptr)
    graph_break(Reason::TensorData, "this line needs a number that comes from a tensor");
  if (result == nullptr) unsupported("this use of a " + type_name(value));
  return result;
}

}  // namespace torchtrace
