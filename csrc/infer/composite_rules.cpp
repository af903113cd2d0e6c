#include "infer/composite_rules.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_unsafe_view.h>
#include <c10/core/GradMode.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "infer/dataless.h"
#include "infer/probe_keys.h"
#include "ops/saving_attention.h"
#include "ops/size_rules.h"
#include "sizes/conditions.h"
#include "torch/autograd_nodes.h"
#include "torch/cuda_driver.h"
#include "torch/leaves.h"
#include "torch/symbolic.h"

namespace torchtrace {
namespace {

Stack call_sibling(const char* name, Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
  return arguments;
}

bool needs_gradient(const OperatorCall& call) {
  bool found = false;
  for_each_tensor(call.args, [&](const at::Tensor& tensor) { found |= tensor.requires_grad(); });
  return found && c10::GradMode::is_enabled();
}

// Like the first argument. Its dimensions lie in the order of those strides, or else are contiguous.
at::Tensor make_result(const OperatorCall& call, const Sizes& sizes, c10::IntArrayRef order = {}) {
  const std::vector<std::int64_t> shape = hints_of(sizes);
  const at::Tensor& first = call.tensor(0);
  return make_dataless(plain_meta(shape,
                                  order.empty() ? c10::IntArrayRef(c10::contiguous_strides(shape))
                                                : at::infer_dense_strides(shape, order),
                                  first.scalar_type(), first.device()));
}

// Stands for the nodes of a call's parts, so that a rehearsed backward pass reaches what the real one will.
struct UnseenParts final : torch::autograd::Node {
  explicit UnseenParts(const OperatorCall& call) {
    for_each_tensor(call.args, [&](const at::Tensor& operand) {
      if (!operand.requires_grad()) return;
      add_next_edge(torch::autograd::impl::gradient_edge(operand));
      gradients.push_back(meta_of_gradient(plain_meta(operand)));
    });
  }

  torch::autograd::variable_list apply(torch::autograd::variable_list&& /*given*/) override {
    torch::autograd::variable_list results;
    for (const TensorMeta& meta : gradients) results.push_back(make_dataless(meta));
    return results;
  }

  std::vector<TensorMeta> gradients;
};

Stack contiguous_result(const OperatorCall& call) {
  return {make_result(call, call.facts->sizes(call).at(0))};
}

// Once it is told how many classes there are, it reads its indices only to check them.
bool is_told_classes(const OperatorCall& call) {
  return size_in(call.args[1]).hint() > 0 && call.tensor(0).scalar_type() == c10::kLong;
}

// On the CPU it has a shortcut for when nobody will need the indices.
bool pools_without_indices(const OperatorCall& call) {
  return call.tensor(0).is_cpu() && call.tensor(0).is_floating_point() && !needs_gradient(call);
}

Stack pooled(const OperatorCall& call) {
  call_sibling("aten::max_pool1d_with_indices", call.args);  // which checks the arguments
  return contiguous_result(call);
}

// (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
bool is_attention_on_gpu(const OperatorCall& call) {
  const at::Tensor& query = call.tensor(0);
  if (!query.is_cuda() || call.facts->sizes(call).empty()) return false;
  const bool is_causal = call.args[5].toBool();
  const auto is_like_query = [&](const at::Tensor& other) {
    return other.device() == query.device() && other.scalar_type() == query.scalar_type();
  };
  const auto suits_as_mask = [&](const at::Tensor& mask) {
    return !is_causal && mask.dim() >= 2 && mask.device() == query.device() &&
           (mask.scalar_type() == c10::kBool || is_like_query(mask));
  };
  if (!is_like_query(call.tensor(1)) || !is_like_query(call.tensor(2)) ||
      (is_given(call.args[3]) && !suits_as_mask(call.tensor(3))))
    return false;
  const Sizes queries = sizes_of(query);
  const Sizes keys = sizes_of(call.tensor(1));
  if (!query.is_floating_point() || (!call.args[7].toBool() && !is_equal(queries[1], keys[1]))) return false;
  if (is_causal) is_equal(queries[2], keys[2]);  // which some kernels need
  // Each width has its own kernels.
  const std::int64_t width = fixed(queries[3]);
  fixed(sizes_of(call.tensor(2))[3]);
  const at::SDPBackend backend = attention_backend(call.args);
  if (backend == at::SDPBackend::math) return cuda::is_preview_on() && !needs_gradient(call);
  // Flash attention pads other widths, and its result is then a part of a wider tensor.
  return backend != at::SDPBackend::flash_attention || width % 8 == 0;
}

Stack attended(const OperatorCall& call) { return {attention_result(call)}; }

// cuDNN's takes the weights apart by their addresses. nn.RNNBase has checked the sizes.
bool is_recurrence_on_gpu(const OperatorCall& call) {
  const at::Tensor& input = call.tensor(0);
  bool are_alike = true;
  for_each_tensor(call.args, [&](const at::Tensor& tensor) {
    are_alike &= tensor.device() == input.device() && tensor.scalar_type() == input.scalar_type();
  });
  return input.is_cuda() && are_alike &&
         c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCUDA) &&
         !call.facts->sizes(call).empty();
}

Stack recurred(const OperatorCall& call) {
  constexpr std::int64_t kStepsOutermost[] = {2, 3, 1};
  Stack results;
  for (const Sizes& sizes : call.facts->sizes(call)) {
    const bool is_transposed = results.empty() && call.named("batch_first")->toBool();
    results.emplace_back(make_result(call, sizes, is_transposed ? kStepsOutermost : c10::IntArrayRef()));
  }
  return results;
}

struct CompositeRule {
  std::string_view name;
  bool (*applies)(const OperatorCall&);
  Stack (*apply)(const OperatorCall&);
};

constexpr CompositeRule kCompositeRules[] = {
    {"gru", is_recurrence_on_gpu, recurred},
    {"lstm", is_recurrence_on_gpu, recurred},
    {"max_pool1d", pools_without_indices, pooled},
    {"one_hot", is_told_classes, contiguous_result},
    {"rnn_relu", is_recurrence_on_gpu, recurred},
    {"rnn_tanh", is_recurrence_on_gpu, recurred},
    {"scaled_dot_product_attention", is_attention_on_gpu, attended},
};

const CompositeRule* composite_rule_for(const OperatorCall& call) {
  const auto* found = std::ranges::find(kCompositeRules, call.facts->name, &CompositeRule::name);
  return found != std::end(kCompositeRules) ? found : nullptr;
}

}  // namespace

at::SDPBackend attention_backend(const Stack& arguments) {
  // The fused kernels lay the usual results out alike, so what the choice among them assumes is not kept.
  const Assumptions ignored;
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kProbeKeys);
  return static_cast<at::SDPBackend>(call_sibling("aten::_fused_sdp_choice", arguments)[0].toInt());
}

at::Tensor attention_result(const OperatorCall& call) {
  constexpr std::int64_t kHeadsWithinRows[] = {4, 2, 3, 1};
  constexpr int kArgumentCount = 8;
  const Sizes sizes = call.facts->sizes(call).at(0);
  switch (attention_backend({call.args.begin(), call.args.begin() + kArgumentCount})) {
    case at::SDPBackend::math: return make_result(call, sizes);
    case at::SDPBackend::efficient_attention: return make_result(call, sizes, kHeadsWithinRows);
    default: return make_result(call, sizes, call.tensor(0).strides());
  }
}

std::optional<Stack> attend_for_training(const OperatorCall& call) {
  const bool is_transformed =
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
  if (call.facts->name != "scaled_dot_product_attention" || !cuda::is_preview_on() || is_transformed ||
      !needs_gradient(call) || !is_attention_on_gpu(call))
    return std::nullopt;
  return Stack{attend_and_save(call.args)};
}

std::optional<Stack> multiply_in_parts(const OperatorCall& call) {
  if (call.facts->name != "matmul" || call.args.size() != 2 || !needs_gradient(call)) return std::nullopt;
  const at::Tensor& left = call.tensor(0);
  const at::Tensor& right = call.tensor(1);
  const ResultSizes result = call.facts->sizes(call);
  if (left.dim() < 2 || right.dim() < 2 || result.empty() || product_of(result[0]) == 0 ||
      left.sym_numel() == 0)
    return std::nullopt;
  if (result[0].size() == 2) return Stack{left.mm(right)};
  const std::span batch = std::span(result[0]).first(result[0].size() - 2);
  const auto stacked = [&](const at::Tensor& factor) {
    Sizes sizes(batch.begin(), batch.end());
    sizes.insert(sizes.end(), {to_size(factor.sym_size(-2)), to_size(factor.sym_size(-1))});
    return factor.expand_symint(to_symints(sizes))
        .reshape_symint({to_symint(product_of(batch)), factor.sym_size(-2), factor.sym_size(-1)});
  };
  const c10::SymInt rows = to_symint(product_of(batch)) * left.sym_size(-2);
  const at::Tensor flat = right.dim() == 2 ? left.reshape_symint({rows, left.sym_size(-1)}).mm(right)
                                           : stacked(left).bmm(stacked(right));
  return Stack{at::_unsafe_view_symint(flat, to_symints(result[0]))};
}

bool has_composite_rule(const OperatorCall& call) {
  const CompositeRule* rule = composite_rule_for(call);
  return rule != nullptr && rule->applies(call);
}

Stack apply_composite_rule(const OperatorCall& call) {
  Stack results = composite_rule_for(call)->apply(call);
  if (!needs_gradient(call)) return results;
  const auto node = make_node<UnseenParts>(call);
  for_each_tensor(results, [&](const at::Tensor& result) {
    torch::autograd::impl::set_gradient_edge(result, {node, node->add_input_metadata(result)});
  });
  return results;
}

}  // namespace torchtrace
