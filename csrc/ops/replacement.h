// Notices when a program replaces the kernel of one of PyTorch's operators, through torch.library.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <vector>

namespace torchtrace {

// Whether the operator's kernel for that device is.
bool is_written_in_python(const c10::OperatorHandle& op, c10::DeviceType device);

class KernelWatch {
 public:
  // It must be an ATen operator, since those are never unregistered. Needs the GIL.
  void add(const c10::OperatorHandle& op, c10::DeviceType device);
  // Cheap enough for each call.
  bool is_any_replaced() const;

 private:
  struct Watched {
    const c10::KernelFunction* place;  // in the dispatcher's tables
    const void* pytorchs_own;          // the kernel in Python that PyTorch itself has put there, if any
  };
  std::vector<Watched> kernels_;
};

}  // namespace torchtrace
