// A generated kernel, with what a call must pass it.
#pragma once

#include <vector>

#include "sizes/size.h"
#include "targets/cuda/program.h"

namespace torchtrace::cuda {

struct GeneratedKernel {
  // Its parameters are these, in this order.
  std::vector<int> tensors;  // buffers, by address
  std::vector<int> numbers;  // buffers of one element in the host's memory, by value
  Sizes sizes;
  // Then, for each part but the last, comes the number of the first block after it.

  struct Part {
    std::size_t count;       // which of the sizes says how many elements or rows it has
    std::int64_t per_block;  // of those
  };
  std::vector<Part> parts;
  int threads = 1;
  Code code;
  std::string title;  // for the profiler
  Program* program = nullptr;

  // `buffers` has the address of each.
  void launch(SymbolValues symbols, void** buffers, Handle stream) const;
};

}  // namespace torchtrace::cuda
