#include "runtime/cpu_layers.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <cmath>

#include "targets/cpu/layers.h"

namespace torchtrace {
namespace {

using fusion::LibraryCall;
using fusion::Term;
using Kind = ir::Parameter::Kind;

// `bind` describes the layer for one call, and `aim` gives it its result.
CpuLayer layer_of(const char* name, const auto& bind, const auto& aim) {
  return [=](SymbolValues symbols, void* const* buffers, c10::function_ref<void*()> place_result) {
    auto layer = bind(symbols, buffers);
    if (!beats_library(layer)) return false;
    RECORD_FUNCTION(name, std::vector<c10::IValue>());
    aim(layer, place_result());
    if constexpr (std::is_void_v<decltype(run(layer))>) {
      run(layer);
      return true;
    } else {
      return run(layer);
    }
  };
}

constexpr auto kAimAtFloats = [](auto& layer, void* result) { layer.result = static_cast<float*>(result); };

bool is_plain_float(const Term& term) {
  return term.dtype == c10::kFloat && term.is_contiguous() && term.count() != 0;
}

bool are_constants(std::span<const ir::Parameter> parameters) {
  return std::ranges::all_of(parameters,
                             [](const ir::Parameter& each) { return each.kind == Kind::Constant; });
}

const float* floats_of(const Term& term, SymbolValues symbols, void* const* buffers) {
  return static_cast<const float*>(term.address(symbols, buffers));
}

// A window's settings, for the last two dimensions. A list of one serves both.
struct Window {
  std::vector<std::int64_t> stride, padding, dilation;

  kernels::Slide slide(const Term& input, const Term& result, std::int64_t length, bool is_across,
                       SymbolValues symbols) const {
    const auto pick = [&](const std::vector<std::int64_t>& list) {
      return is_across ? list.back() : list.front();
    };
    const std::size_t dim = input.sizes.size() - (is_across ? 1 : 2);
    return {input.sizes[dim].at(symbols),
            result.sizes[dim].at(symbols),
            length,
            pick(stride),
            pick(padding),
            pick(dilation)};
  }
};

// (input, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
CpuLayer as_convolution(const LibraryCall& call, const Term& result) {
  const std::span parameters(call.call().parameters);
  const std::vector<Term>& operands = call.operands;
  const std::size_t rank = result.sizes.size();
  const auto is_operand = [&](int position) { return parameters[position].kind == Kind::Operand; };
  if ((rank != 3 && rank != 4) || !is_operand(0) || !is_operand(1) ||
      (!is_operand(2) && is_given(parameters[2].constant)) || !are_constants(parameters.subspan(3)) ||
      parameters[6].constant.toBool() || !is_plain_float(result) ||
      !std::ranges::all_of(operands, is_plain_float))
    return {};
  const Window window = {parameters[3].constant.toIntVector(), parameters[4].constant.toIntVector(),
                         parameters[5].constant.toIntVector()};
  const std::int64_t groups = parameters[8].constant.toInt();
  const auto bind = [=](SymbolValues symbols, void* const* buffers) {
    const Term& input = operands[0];
    const auto weight_size = [&](std::size_t dim) { return operands[1].sizes[dim].at(symbols); };
    return kernels::Convolution{
        .images = input.sizes[0].at(symbols),
        .groups = groups,
        .inputs = weight_size(1),
        .outputs = weight_size(0) / groups,
        .down = rank == 4 ? window.slide(input, result, weight_size(2), false, symbols)
                          : kernels::Slide{1, 1, 1, 1, 0, 1},
        .across = window.slide(input, result, weight_size(rank - 1), true, symbols),
        .input = floats_of(input, symbols, buffers),
        .weight = floats_of(operands[1], symbols, buffers),
        .bias = operands.size() > 2 ? floats_of(operands[2], symbols, buffers) : nullptr};
  };
  return layer_of("convolution", bind, kAimAtFloats);
}

// (input, kernel_size, stride, padding, dilation, ceil_mode)
CpuLayer as_max_pool(const LibraryCall& call, const Term& result) {
  const std::span parameters(call.call().parameters);
  if (call.operands.size() != 1 || !are_constants(parameters.subspan(1)) || !is_plain_float(result) ||
      !is_plain_float(call.operands[0]))
    return {};
  const std::vector<std::int64_t> lengths = parameters[1].constant.toIntVector();
  Window window = {parameters[2].constant.toIntVector(), parameters[3].constant.toIntVector(),
                   parameters[4].constant.toIntVector()};
  if (window.stride.empty()) window.stride = lengths;
  const auto bind = [=, input = call.operands[0]](SymbolValues symbols, void* const* buffers) {
    const kernels::Slide down = window.slide(input, result, lengths.front(), false, symbols);
    const kernels::Slide across = window.slide(input, result, lengths.back(), true, symbols);
    const std::size_t rank = input.sizes.size();
    const std::int64_t planes =
        input.sizes[rank - 3].at(symbols) * (rank == 4 ? input.sizes[0].at(symbols) : 1);
    return kernels::MaxPool{planes, down, across, floats_of(input, symbols, buffers)};
  };
  return layer_of("max_pool", bind, kAimAtFloats);
}

// (query, key, value, dropout_p, is_causal, attn_mask, scale)
CpuLayer as_flash_attention(const LibraryCall& call, const Term& result) {
  const std::span parameters(call.call().parameters);
  std::vector<Term> operands = call.operands;
  const bool has_mask = parameters[5].kind == Kind::Operand;
  const bool is_float =
      result.dtype == c10::kFloat || result.dtype == c10::kBFloat16 || result.dtype == c10::kHalf;
  if (!is_float || operands.size() != (has_mask ? 4U : 3U) ||
      (!has_mask && is_given(parameters[5].constant)) || !are_constants(parameters.subspan(3, 2)) ||
      !are_constants(parameters.subspan(6)) || parameters[3].constant.toDouble() != 0)
    return {};
  if (has_mask) {
    Term& mask = operands[3];
    if (mask.sizes.size() != 2 && mask.sizes.size() != 4) return {};
    mask.sizes.insert(mask.sizes.begin(), 4 - mask.sizes.size(), 1);
    mask.strides.insert(mask.strides.begin(), 4 - mask.strides.size(), 0);
    for (std::size_t dim = 0; dim < 3; ++dim) {
      if (mask.sizes[dim] == 1) mask.strides[dim] = 0;
    }
    if (!is_equal(mask.sizes[3], operands[1].sizes[2])) return {};
  }
  const auto suits = [&](const Term& term) {
    return term.dtype == result.dtype && term.sizes.size() == 4 && term.strides[3] == 1 && term.count() != 0;
  };
  const auto is_like_query = [&](const Term& term) {
    return is_equal(term.sizes[0], result.sizes[0]) && is_equal(term.sizes[3], result.sizes[3]);
  };
  if (!suits(result) || !std::ranges::all_of(operands, suits) ||
      !std::ranges::all_of(std::span(operands).first(3), is_like_query) ||
      !std::ranges::equal(operands[1].sizes, operands[2].sizes, is_equal))
    return {};

  const std::optional<double> scale = parameters[6].constant.toOptional<double>();
  const bool is_causal = parameters[4].constant.toBool();
  const auto bind = [=](SymbolValues symbols, void* const* buffers) {
    const auto strides = [&](const Term& term, const void* data) {
      return kernels::Heads{data, term.strides[0].at(symbols), term.strides[1].at(symbols),
                            term.strides[2].at(symbols)};
    };
    const auto heads = [&](int position) {
      return strides(operands[position], operands[position].address(symbols, buffers));
    };
    const auto size = [&](int position, int dim) { return operands[position].sizes[dim].at(symbols); };
    return kernels::Attention{.dtype = result.dtype,
                              .batches = size(0, 0),
                              .heads = size(0, 1),
                              .heads_per_key = size(0, 1) / size(1, 1),
                              .queries = size(0, 2),
                              .keys = size(1, 2),
                              .width = size(0, 3),
                              .query = heads(0),
                              .key = heads(1),
                              .value = heads(2),
                              .mask = has_mask ? heads(3) : kernels::Heads{},
                              .result = strides(result, nullptr),
                              .scale = static_cast<float>(scale.value_or(1 / std::sqrt(size(0, 3)))),
                              .is_causal = is_causal};
  };
  return layer_of("attention", bind, [](kernels::Attention& layer, void* data) { layer.result.data = data; });
}

}  // namespace

CpuLayer as_cpu_layer(const LibraryCall& call, const std::vector<fusion::Buffer>& buffers) {
  if (call.results.empty() || call.results[0] < 0) return {};
  const std::string& name = call.call().facts->name;
  const auto result = [&] { return Term::of(call.results[0], *buffers[call.results[0]].meta); };
  if (name == "convolution") return as_convolution(call, result());
  if (name == "max_pool2d_with_indices") return as_max_pool(call, result());
  if (name == "_scaled_dot_product_flash_attention_for_cpu") return as_flash_attention(call, result());
  return {};
}

}  // namespace torchtrace
