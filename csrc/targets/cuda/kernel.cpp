#include "targets/cuda/kernel.h"

#include <ATen/record_function.h>
#include <c10/util/SmallVector.h>

namespace torchtrace::cuda {

void GeneratedKernel::launch(SymbolValues symbols, void** buffers, Handle stream) const {
  RECORD_FUNCTION(std::string_view(title), std::vector<c10::IValue>());
  c10::SmallVector<std::int64_t, 8> values;
  for (const Size& size : sizes) values.push_back(size.at(symbols));
  std::int64_t blocks = 0;
  for (const auto& [count, per_block] : parts)
    values.push_back(blocks += (values[count] + per_block - 1) / per_block);
  values.pop_back();
  c10::SmallVector<void*, 24> arguments;
  for (const int buffer : tensors) arguments.push_back(static_cast<void*>(&buffers[buffer]));
  for (const int buffer : numbers) arguments.push_back(buffers[buffer]);
  for (std::int64_t& value : values) arguments.push_back(&value);
  if (blocks > 0) program->launch(blocks, threads, arguments, stream);
}

}  // namespace torchtrace::cuda
