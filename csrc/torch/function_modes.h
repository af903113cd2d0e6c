// The thread's real __torch_function__ state. A trace inlines the handlers, so they must not see its guards,
// its inference or its graph.
#pragma once

#include <span>
#include <vector>

#include "python/ref.h"
#include "torch/tensors.h"

namespace torchtrace {

// In the order of LibTorch's TorchFunctionDisabledState.
enum class Disabled : std::uint8_t { Nothing, Subclasses, Everything };
Disabled disabled_overrides();

// Replaces the stack of TorchFunctionModes. The innermost is last.
void set_function_modes(std::span<PyObject* const> modes);

// Takes the active TorchFunctionModes off the thread while it lives.
class FunctionModesSuspended {
 public:
  // `modes` are those of the call.
  explicit FunctionModesSuspended(const Modes& modes);
  ~FunctionModesSuspended();
  FunctionModesSuspended(const FunctionModesSuspended&) = delete;
  FunctionModesSuspended& operator=(const FunctionModesSuspended&) = delete;

  // What the thread's newest instance took.
  static std::span<const Ref> taken();
  // current_modes() as they were before that.
  static Modes modes_of_call();

 private:
  std::vector<Ref> taken_;
  const FunctionModesSuspended*& newest_;
  const FunctionModesSuspended* outer_;
};

// While it lives, tensor subclasses behave as plain tensors.
class SubclassesDisabled {
 public:
  SubclassesDisabled();
  ~SubclassesDisabled();
  SubclassesDisabled(const SubclassesDisabled&) = delete;
  SubclassesDisabled& operator=(const SubclassesDisabled&) = delete;

 private:
  Disabled before_ = disabled_overrides();
};

}  // namespace torchtrace
