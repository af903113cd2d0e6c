// A backward pass through a segment for which its fused kernels won't do, as under `create_graph`.
//
// The segment's operators are called again through autograd, which makes eager's own nodes. No kernel runs:
// each result is what the segment has saved, or else a tensor without data, which no node will read.
#pragma once

#include <span>
#include <vector>

#include "ir/segment.h"
#include "torch/autograd_nodes.h"

namespace torchtrace {

// Gives the gradient for each of the node's edges that is wanted.
std::vector<at::Tensor> redo_backward(const ir::Segment& segment, const torch::autograd::Node& node,
                                      std::span<const c10::IValue> saved, SymbolValues symbols,
                                      const std::vector<at::Tensor>& tangents,
                                      const std::vector<bool>& wanted);

// Without symbols or a history.
TensorMeta bound_meta(const TensorMeta& meta, SymbolValues symbols);

}  // namespace torchtrace
