// Finds the attention that our CUDA kernel can do.
#pragma once

#include <cmath>
#include <optional>

#include "fusion/dataflow.h"
#include "targets/cuda/layers.h"

namespace torchtrace {

struct AttentionOperands {
  fusion::Term query, key, value, result;
  std::optional<fusion::Term> mask;  // with all four dimensions
  double scale;
  bool is_causal;
  bool is_unfused_in_library = false;
  bool is_flash_in_library = false;
  float masked_score = -INFINITY;  // what a mask's False adds

  // Sets those three by what the library would do with the call, on that device. False if that can't be told.
  bool follow_library(const fusion::LibraryCall& call, c10::Device device);
  cuda::Code code() const;
  // Without its result's address. `buffers` has that of each.
  cuda::Attention bind(SymbolValues symbols, void* const* buffers) const;
};

// It may assume conditions.
std::optional<AttentionOperands> as_attention(const fusion::LibraryCall& call,
                                              const std::vector<fusion::Buffer>& buffers);

}  // namespace torchtrace
