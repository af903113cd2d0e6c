#include "python/interrupts.h"

#include "python/objects.h"

namespace torchtrace {
namespace {

thread_local InterruptHolder* innermost_holder = nullptr;

}  // namespace

InterruptHolder::InterruptHolder() : innermost_(innermost_holder), outer_(std::exchange(innermost_, this)) {}

void InterruptHolder::hold_any() {
  if (PyErr_CheckSignals() == 0) return;
  if (innermost_holder == nullptr) throw PythonError();
  innermost_holder->exception_ = Ref::create(PythonError().exception());
}

void InterruptHolder::raise_held() {
  if (innermost_holder != nullptr && innermost_holder->exception_)
    throw PythonError(innermost_holder->take());
}

}  // namespace torchtrace
