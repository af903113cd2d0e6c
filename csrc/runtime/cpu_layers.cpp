#include "runtime/cpu_layers.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <cmath>

#include "fusion/recipe.h"
#include "targets/cpu/layers.h"

namespace torchtrace {
namespace {

using fusion::LibraryCall;
using fusion::Term;
using Kind = ir::Parameter::Kind;

// `bind` describes the layer for one call, and `aim` gives it its result.
CpuLayer layer_of(const char* name, const auto& bind, const auto& aim) {
  return [=](SymbolValues symbols, void* const* buffers, c10::function_ref<void*(int)> place_result) {
    auto layer = bind(symbols, buffers);
    if (!beats_library(layer)) return false;
    RECORD_FUNCTION(name, std::vector<c10::IValue>());
    aim(layer, place_result);
    if constexpr (std::is_void_v<decltype(run(layer))>) {
      run(layer);
      return true;
    } else {
      return run(layer);
    }
  };
}

constexpr auto kAimAtFloats = [](auto& layer, auto place) { layer.result = static_cast<float*>(place(0)); };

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

kernels::Heads heads_of(const Term& term, SymbolValues symbols, const void* data) {
  return {data, term.strides[0].at(symbols), term.strides[1].at(symbols), term.strides[2].at(symbols)};
}

kernels::Heads heads_in(const Term& term, SymbolValues symbols, void* const* buffers) {
  return heads_of(term, symbols, term.address(symbols, buffers));
}

bool has_dense_rows(const Term& term, c10::ScalarType dtype) {
  return term.dtype == dtype && term.sizes.size() == 4 && term.strides[3] == 1 && term.count() != 0;
}

using BindAttention = std::function<kernels::Attention(SymbolValues, void* const*)>;

// Describes it without its results. `operands` are the query, the key, the value and any mask, and `settings`
// are (dropout_p, is_causal, attn_mask, scale). Empty if our kernels can't do it.
BindAttention attention_of(std::vector<Term> operands, std::span<const ir::Parameter> settings) {
  const bool has_mask = settings[2].kind == Kind::Operand;
  const Term query = operands[0];
  if ((query.dtype != c10::kFloat && !fusion::is_half(query.dtype)) ||
      operands.size() != (has_mask ? 4U : 3U) || (!has_mask && is_given(settings[2].constant)) ||
      !are_constants(settings.first(2)) || !are_constants(settings.subspan(3)) ||
      settings[0].constant.toDouble() != 0)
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
  const auto suits = [&](const Term& term) { return has_dense_rows(term, query.dtype); };
  const auto is_like_query = [&](const Term& term) {
    return is_equal(term.sizes[0], query.sizes[0]) && is_equal(term.sizes[3], query.sizes[3]);
  };
  if (!std::ranges::all_of(operands, suits) ||
      !std::ranges::all_of(std::span(operands).first(3), is_like_query) ||
      !std::ranges::equal(operands[1].sizes, operands[2].sizes, is_equal))
    return {};

  const std::optional<double> scale = settings[3].constant.toOptional<double>();
  const bool is_causal = settings[1].constant.toBool();
  return [=](SymbolValues symbols, void* const* buffers) {
    const auto heads = [&](int position) { return heads_in(operands[position], symbols, buffers); };
    const auto size = [&](int position, int dim) { return operands[position].sizes[dim].at(symbols); };
    return kernels::Attention{.dtype = query.dtype,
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
                              .scale = static_cast<float>(scale.value_or(1 / std::sqrt(size(0, 3)))),
                              .is_causal = is_causal};
  };
}

// (query, key, value, *settings) -> (result, log_totals)
CpuLayer as_flash_attention(const LibraryCall& call, const std::vector<Term>& results, bool is_alone) {
  if (call.operands.size() < 3 || !has_dense_rows(results[0], call.operands[0].dtype)) return {};
  const BindAttention inputs = attention_of(call.operands, std::span(call.call().parameters).subspan(3));
  if (!inputs) return {};
  const auto bind = [=](SymbolValues symbols, void* const* buffers) {
    kernels::Attention attention = inputs(symbols, buffers);
    attention.result = heads_of(results[0], symbols, nullptr);
    attention.log_totals = heads_of(results[1], symbols, nullptr);
    return attention;
  };
  return layer_of("attention", bind, [=](kernels::Attention& layer, auto place) {
    layer.result.data = place(0);
    if (!is_alone) layer.log_totals.data = place(1);
  });
}

// (gradient, query, key, value, result, log_totals, *settings)
CpuLayer as_attention_gradients(const LibraryCall& call, const std::vector<Term>& results) {
  const auto suits = [](const Term& term) { return has_dense_rows(term, c10::kFloat); };
  const std::vector<Term>& all = call.operands;
  if (all.size() < 6 || !suits(all[0]) || !suits(all[4]) || !std::ranges::all_of(results, suits)) return {};
  std::vector<Term> operands = {all[1], all[2], all[3]};
  operands.insert(operands.end(), all.begin() + 6, all.end());
  const BindAttention inputs = attention_of(operands, std::span(call.call().parameters).subspan(6));
  if (!inputs) return {};
  const auto bind = [=](SymbolValues symbols, void* const* buffers) {
    kernels::AttentionGradients pass = {
        inputs(symbols, buffers), heads_in(all[0], symbols, buffers), heads_of(results[0], symbols, nullptr),
        heads_of(results[1], symbols, nullptr), heads_of(results[2], symbols, nullptr)};
    pass.attention.result = heads_in(all[4], symbols, buffers);
    pass.attention.log_totals = heads_in(all[5], symbols, buffers);
    return pass;
  };
  return layer_of("attention backward", bind, [](kernels::AttentionGradients& pass, auto place) {
    pass.of_query.data = place(0);
    pass.of_key.data = place(1);
    pass.of_value.data = place(2);
  });
}

// (gradient, indices, num_weights, padding_idx, scale_grad_by_freq). The library would make the table in
// memory of its own, and call an operator for each row.
CpuLayer as_table_gradient(const LibraryCall& call, const Term& result) {
  const std::span parameters(call.call().parameters);
  const std::vector<Term>& operands = call.operands;
  if (operands.size() != 2 || !are_constants(parameters.subspan(3)) || parameters[4].constant.toBool() ||
      !is_plain_float(operands[0]) || !is_plain_float(result) || operands[1].dtype != c10::kLong)
    return {};
  const auto bind = [=, indices = operands[1].row_major(), padding = parameters[3].constant.toInt()](
                        SymbolValues symbols, void* const* buffers) {
    return kernels::TableGradient{.rows = result.sizes[0].at(symbols),
                                  .width = result.sizes[1].at(symbols),
                                  .lookups = operands[1].count().at(symbols),
                                  .padding_row = padding,
                                  .gradient = floats_of(operands[0], symbols, buffers),
                                  .indices = static_cast<const std::int64_t*>(buffers[operands[1].buffer]),
                                  .index_access = kernels::bind(indices, symbols)};
  };
  return layer_of("embedding backward", bind, kAimAtFloats);
}

}  // namespace

CpuLayer as_cpu_layer(const LibraryCall& call, const std::vector<fusion::Buffer>& buffers, bool is_alone) {
  if (call.results.empty() || std::ranges::count(call.results, -1) > 0) return {};
  const std::string& name = call.call().facts->name;
  const auto results = [&] {
    std::vector<Term> terms;
    terms.reserve(call.results.size());
    for (const fusion::BufferId id : call.results) terms.push_back(Term::of(id, *buffers[id].meta));
    return terms;
  };
  if (name == "convolution") return as_convolution(call, results()[0]);
  if (name == "max_pool2d_with_indices" && is_alone) return as_max_pool(call, results()[0]);
  if (name == "embedding_dense_backward") return as_table_gradient(call, results()[0]);
  if (name == "_scaled_dot_product_flash_attention_for_cpu")
    return as_flash_attention(call, results(), is_alone);
  if (name == "_scaled_dot_product_flash_attention_for_cpu_backward")
    return as_attention_gradients(call, results());
  return {};
}

}  // namespace torchtrace
