#include "runtime/attention.h"

#include <ATen/Context.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "fusion/recipe.h"
#include "infer/composite_rules.h"
#include "infer/dataless.h"

namespace torchtrace {
namespace {

// Otherwise the program has asked for one of PyTorch's kernels.
bool may_use_any_kernel() {
  const at::Context& context = at::globalContext();
  return context.userEnabledFlashSDP() && context.userEnabledMemEfficientSDP() &&
         context.userEnabledCuDNNSDP();
}

fusion::Term broadcast_to_scores(fusion::Term mask) {
  mask.sizes.insert(mask.sizes.begin(), 4 - mask.sizes.size(), 1);
  mask.strides.insert(mask.strides.begin(), 4 - mask.strides.size(), 0);
  for (std::size_t dim = 0; dim < 4; ++dim) {
    if (mask.sizes[dim] == 1) mask.strides[dim] = 0;
  }
  return mask;
}

// In some releases, cuDNN is given a finite number for False. A row that is all masked is then not zeros.
std::optional<bool> masks_finitely_for_cudnn(c10::Device device, c10::ScalarType dtype, std::int64_t width) {
  static std::optional<bool> known;
  // Finding out waits for the device, which a capture doesn't allow.
  if (known || cuda::OnDevice(device).is_capturing()) return known;
  const at::Tensor ones = at::ones({1, 1, 8, width}, at::dtype(dtype).device(device));
  const at::Tensor mask = at::zeros({8, 8}, ones.options().dtype(c10::kBool));
  if (attention_backend({ones, ones, ones, mask, 0.0, false, {}, false}) == at::SDPBackend::cudnn_attention)
    known = at::scaled_dot_product_attention(ones, ones, ones, mask).cpu()[0][0][0][0].item<float>() != 0;
  return known;
}

}  // namespace

bool AttentionOperands::follow_library(const fusion::LibraryCall& call, c10::Device device) {
  constexpr float kLowestHalf = -65504;
  const fusion::Term* next = call.operands.data();
  const auto next_example = [&]() -> c10::IValue {
    const fusion::Term& term = *next++;
    return make_dataless(plain_meta(hints_of(term.sizes), hints_of(term.strides), term.dtype, device));
  };
  Stack arguments;
  push_arguments(call.call(), next_example, {}, arguments);
  const at::SDPBackend backend = attention_backend(arguments);
  is_flash_in_library = backend == at::SDPBackend::flash_attention;
  if (!cuda::is_preview_on()) return !mask || mask->dtype != c10::kBool;
  is_unfused_in_library = backend == at::SDPBackend::math;
  if (backend != at::SDPBackend::cudnn_attention || !mask || mask->dtype != c10::kBool) return true;
  const std::optional<bool> is_finite = masks_finitely_for_cudnn(device, query.dtype, query.sizes[3].hint());
  if (is_finite == true) masked_score = kLowestHalf;
  return is_finite.has_value();
}

cuda::Code AttentionOperands::code() const {
  return cuda::attention_code(query.dtype, mask ? mask->dtype : c10::kBool, query.sizes[3].hint());
}

cuda::Attention AttentionOperands::bind(SymbolValues symbols, void* const* buffers) const {
  const auto strides = [&](const fusion::Term& term, const void* data) {
    return cuda::Heads{data, term.strides[0].at(symbols), term.strides[1].at(symbols),
                       term.strides[2].at(symbols)};
  };
  const auto heads = [&](const fusion::Term& term) { return strides(term, term.address(symbols, buffers)); };
  const auto size = [&](const fusion::Term& term, int dim) {
    return static_cast<int>(term.sizes[dim].at(symbols));
  };
  return {.query = heads(query),
          .key = heads(key),
          .value = heads(value),
          .mask = mask ? heads(*mask) : cuda::Heads{},
          .result = strides(result, nullptr),
          .mask_column_stride = mask ? mask->strides[3].at(symbols) : 0,
          .heads = size(query, 1),
          .heads_per_key = size(query, 1) / size(key, 1),
          .queries = size(query, 2),
          .keys = size(key, 2),
          .scale = static_cast<float>(scale),
          .masked_score = masked_score,
          .is_causal = is_causal,
          .batches = size(query, 0),
          .width = size(query, 3),
          .has_changing_sizes =
              !query.sizes[0].is_constant() || !query.sizes[2].is_constant() || !key.sizes[2].is_constant(),
          .is_unfused_in_library = is_unfused_in_library,
          .is_flash_in_library = is_flash_in_library};
}

// (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
std::optional<AttentionOperands> as_attention(const fusion::LibraryCall& call,
                                              const std::vector<fusion::Buffer>& buffers) {
  const std::vector<fusion::Term>& operands = call.operands;
  const std::vector<ir::Parameter>& parameters = call.call().parameters;
  if (call.call().facts->name != "scaled_dot_product_attention" || !may_use_any_kernel()) return std::nullopt;
  const fusion::Term result = fusion::Term::of(call.results[0], *buffers[call.results[0]].meta);
  const Size& width = result.sizes[3];
  const auto suits = [&](const fusion::Term& term) {
    return term.sizes[3] == width && term.strides[3] == 1 && term.count() != 0 &&
           is_at_most(term.count(), std::numeric_limits<int>::max());
  };
  if (!fusion::is_half(result.dtype) || !width.is_constant() || !cuda::is_attention_width(width.hint()) ||
      parameters[4].constant.toDouble() != 0 || parameters[3].kind == ir::Parameter::Kind::FreshTensor ||
      !suits(result) || !std::ranges::all_of(std::span(operands).first(3), suits))
    return std::nullopt;
  return AttentionOperands{
      .query = operands[0],
      .key = operands[1],
      .value = operands[2],
      .result = result,
      .mask = operands.size() > 3 ? std::optional(broadcast_to_scores(operands[3])) : std::nullopt,
      .scale = parameters[6].constant.toOptional<double>().value_or(
          1 / std::sqrt(static_cast<double>(width.hint()))),
      .is_causal = parameters[5].constant.toBool()};
}

}  // namespace torchtrace
