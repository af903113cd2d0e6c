#include "torch/function_modes.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/PyInterpreter.h>

#include <algorithm>
#include <memory>
#include <utility>

// Declared in <torch/csrc/PyInterpreter.h>, which brings in all of pybind11.
c10::impl::PyInterpreter* getPyInterpreter();

namespace torchtrace {
namespace {

using State = at::impl::PythonTorchFunctionTLS;

thread_local const FunctionModesSuspended* newest_suspension = nullptr;

std::vector<Ref> pop_all() {
  std::vector<Ref> modes;
  while (State::stack_len() > 0) modes.push_back(Ref::create(State::pop_stack()->ptr(getPyInterpreter())));
  std::ranges::reverse(modes);
  return modes;
}

void push(PyObject* mode) {
  State::push_onto_stack(std::make_shared<c10::SafePyObject>(Py_NewRef(mode), getPyInterpreter()));
}

void disable(Disabled what) {
  State::set_disabled_state(static_cast<at::impl::TorchFunctionDisabledState>(what));
}

}  // namespace

Disabled disabled_overrides() { return static_cast<Disabled>(State::get_disabled_state()); }

void set_function_modes(std::span<PyObject* const> modes) {
  const std::vector<Ref> replaced = pop_all();
  std::ranges::for_each(modes, push);
}

FunctionModesSuspended::FunctionModesSuspended(const Modes& modes)
    : newest_(newest_suspension), outer_(std::exchange(newest_, this)) {
  if (modes.intercepted && at::impl::torch_function_mode_enabled()) taken_ = pop_all();
}

FunctionModesSuspended::~FunctionModesSuspended() {
  for (const Ref& mode : taken_) push(mode);
  newest_ = outer_;
}

std::span<const Ref> FunctionModesSuspended::taken() {
  return newest_suspension != nullptr ? std::span(newest_suspension->taken_) : std::span<const Ref>();
}

Modes FunctionModesSuspended::modes_of_call() {
  Modes modes = current_modes();
  modes.intercepted |= !taken().empty();
  return modes;
}

SubclassesDisabled::SubclassesDisabled() { disable(std::max(before_, Disabled::Subclasses)); }
SubclassesDisabled::~SubclassesDisabled() { disable(before_); }

}  // namespace torchtrace
