// Tensors that own no memory, through which library calls see buffers. Each call aims them anew.
#pragma once

#include <vector>

#include "torch/aten.h"

namespace torchtrace {

// A Python object that a kernel written in Python has left behind is no owner.
bool is_sole_owner(const at::Tensor& tensor);

class Windows {
 public:
  const at::Tensor& next(void* data, c10::ScalarType dtype, c10::Device device, c10::IntArrayRef sizes,
                         c10::IntArrayRef strides, std::int64_t bytes);
  // After the call. One that it has kept, as a kernel written in Python might, gets a copy of what it showed.
  void close();

 private:
  std::vector<at::Tensor> tensors_;
  std::size_t used_ = 0;
};

}  // namespace torchtrace
