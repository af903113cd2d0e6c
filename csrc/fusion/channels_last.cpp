#include "fusion/channels_last.h"

#include <algorithm>
#include <unordered_set>

#include "fusion/recipe.h"
#include "torch/layout.h"

namespace torchtrace::fusion {
namespace {

// cuDNN has no such gain from grouped convolutions.
bool is_plain_convolution(const ir::Function& function, const ir::Instruction& instruction) {
  constexpr int kGroups = 8;
  return instruction.kind == ir::Instruction::Kind::Compute &&
         instruction.call->facts->name == "convolution" &&
         is_half(dtype_of(function.meta(instruction.operands[0]))) &&
         instruction.call->parameters[kGroups].constant.isSameIdentity(1);
}

// How many of its operands, from the first, may have any layout without changing its results' values.
std::size_t flexible_operands(const ir::Function& function, const ir::Instruction& instruction) {
  if (instruction.kind != ir::Instruction::Kind::Compute && instruction.kind != ir::Instruction::Kind::Store)
    return 0;
  const OperatorFacts& facts = *instruction.call->facts;
  if (facts.is_random) return 0;
  if (facts.has(OperatorFacts::kElementwise) || facts.name == "cat") return instruction.operands.size();
  constexpr std::string_view kLayers[] = {"_to_copy", "avg_pool2d", "cudnn_batch_norm",
                                          "max_pool2d_with_indices", "native_batch_norm"};
  return is_plain_convolution(function, instruction) || std::ranges::count(kLayers, facts.name) > 0 ? 1 : 0;
}

// Of a tensor that would lie otherwise with its channels last. For anything else, 0.
std::int64_t elements_to_move(const ir::Function& function, ir::ValueId id) {
  if (id < 0 || function.values[id].is_number) return 0;
  const TensorMeta& meta = function.meta(id);
  const bool is_map = meta.rank() == 4 && meta.sizes[1] > 1 && meta.sizes[2] * meta.sizes[3] > 1;
  return is_map && meta.all_strides() == contiguous_strides(meta.all_sizes()) ? extent_of(meta) : 0;
}

std::shared_ptr<const TensorMeta> with_channels_last(TensorMeta meta) {
  const Sizes sizes = meta.all_sizes();
  const Sizes strides = contiguous_strides({sizes[0], sizes[2], sizes[3], sizes[1]});
  meta.set_layout(sizes, Sizes{strides[0], strides[3], strides[1], strides[2]});
  return std::make_shared<const TensorMeta>(std::move(meta));
}

}  // namespace

Layouts choose_channels_last(const ir::Function& function, std::span<const ir::Instruction> stretch,
                             const std::vector<bool>& escapes) {
  const auto convolves = [&](const ir::Instruction& each) { return is_plain_convolution(function, each); };
  if (std::ranges::none_of(stretch, convolves)) return {};
  std::unordered_set<ir::ValueId> fixed;
  for (const ir::Instruction& instruction : stretch)
    fixed.insert(instruction.operands.begin() + flexible_operands(function, instruction),
                 instruction.operands.end());

  // It spreads from the convolutions. Where it meets eager's layout, a map is transposed after all.
  Layouts chosen;
  std::int64_t spared = 0;
  std::int64_t transposed = 0;
  for (const ir::Instruction& instruction : stretch) {
    ir::ValueIds maps(instruction.operands.begin(),
                      instruction.operands.begin() + flexible_operands(function, instruction));
    const auto is_chosen = [&](ir::ValueId id) { return chosen.contains(id); };
    if (!convolves(instruction) && std::ranges::none_of(maps, is_chosen)) continue;
    for (const ir::ValueId id : instruction.results) {
      if (elements_to_move(function, id) > 0 && !escapes[id] && !fixed.contains(id))
        chosen[id] = with_channels_last(function.meta(id));
      maps.push_back(id);
    }
    if (std::ranges::none_of(maps, is_chosen)) continue;
    for (const ir::ValueId id : maps) {
      if (!is_chosen(id)) transposed += elements_to_move(function, id);
      if (is_chosen(id) && convolves(instruction)) spared += elements_to_move(function, id);
    }
  }
  // Only cuDNN has kernels that are made for transposing.
  constexpr std::int64_t kCostOfOurTransposing = 4;
  return spared > kCostOfOurTransposing * transposed ? chosen : Layouts();
}

}  // namespace torchtrace::fusion
