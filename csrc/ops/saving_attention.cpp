#include "ops/saving_attention.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/library.h>

#include <array>

#include "torch/autograd_nodes.h"

namespace torchtrace {
namespace {

namespace autograd = torch::autograd;

using Mask = std::optional<at::Tensor>;
using Choice = std::array<bool, 4>;  // among the query, the key, the value and the mask
using AttentionInputs = std::array<at::Tensor, 4>;
using ResultAndGraph = std::tuple<at::Tensor, at::Tensor>;

// The graph owns neither the operands' memory nor the result's. The plan does, and may move them.
struct PrivateGraph {
  AttentionInputs operands;
  at::Tensor result;
};

// Whatever the caller's modes are.
class UnderPlainAutograd {
 public:
  UnderPlainAutograd() {
    c10::AutogradState::set_tls_state({/*grad_mode=*/true, /*inference_mode=*/false, /*fw_grad_mode=*/false,
                                       /*multithreading_enabled=*/false});
  }
  ~UnderPlainAutograd() { c10::AutogradState::set_tls_state(outer_); }
  UnderPlainAutograd(const UnderPlainAutograd&) = delete;
  UnderPlainAutograd& operator=(const UnderPlainAutograd&) = delete;

 private:
  c10::AutogradState outer_ = c10::AutogradState::get_tls_state();
  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set, c10::default_excluded_set};
};

at::Tensor tensor_over(c10::DataPtr memory, std::size_t bytes, const TensorMeta& meta) {
  return make_tensor(meta, c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(memory)));
}

c10::DataPtr borrowed_from(const at::Tensor& tensor) {
  return {const_cast<void*>(tensor.const_data_ptr()), tensor.device()};
}

at::Tensor alias_of(const at::Tensor& tensor) {
  const TensorMeta meta = plain_meta(tensor);
  return tensor_over(borrowed_from(tensor), extent_of(meta) * tensor.itemsize(), meta);
}

// It leaves the tensor, and what autograd has saved of it, with no memory.
at::Tensor take_memory_of(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  c10::DataPtr memory = storage.set_data_ptr({nullptr, tensor.device()});
  return make_tensor(plain_meta(tensor),
                     c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(memory),
                                  storage.allocator(), /*resizable=*/true));
}

ResultAndGraph attend_privately(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                const Mask& mask, double dropout, bool is_causal, std::optional<double> scale,
                                bool shares_keys, Choice wanted) {
  const UnderPlainAutograd recording;
  auto graph =
      std::make_unique<PrivateGraph>(AttentionInputs{query, key, value, mask.value_or(at::Tensor())});
  AttentionInputs& inputs = graph->operands;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].defined()) inputs[i] = alias_of(inputs[i]).set_requires_grad(wanted[i]);
  }
  graph->result = at::scaled_dot_product_attention(inputs[0], inputs[1], inputs[2],
                                                   inputs[3].defined() ? Mask(inputs[3]) : std::nullopt,
                                                   dropout, is_causal, scale, shares_keys);
  TORCH_INTERNAL_ASSERT(graph->result.storage_offset() == 0);
  at::Tensor result = take_memory_of(graph->result);
  // Its address is the graph's, which no kernel ever follows.
  void* const address = graph.release();
  c10::DataPtr owner(
      address, address, [](void* own) { delete static_cast<PrivateGraph*>(own); }, query.device());
  return {std::move(result),
          tensor_over(std::move(owner), 1, plain_meta({1}, {1}, c10::kByte, query.device()))};
}

// Dense, with the order of that operand's strides.
at::Tensor laid_out_like(const at::Tensor& operand, const at::Tensor& gradient) {
  const std::vector<std::int64_t> strides = at::infer_dense_strides(operand.sizes(), operand.strides());
  bool fits = gradient.storage_offset() == 0;
  for (std::int64_t dim = 0; dim < operand.dim(); ++dim)
    fits &= operand.size(dim) == 1 || gradient.stride(dim) == strides[dim];
  if (!fits) return at::empty_strided(operand.sizes(), strides, operand.options()).copy_(gradient);
  return make_tensor(plain_meta(operand.sizes(), strides, operand.scalar_type(), operand.device()),
                     gradient.storage());
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> differentiate_privately(
    const at::Tensor& gradient, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const Mask& mask, const at::Tensor& result, const at::Tensor& saved, Choice wanted) {
  const UnderPlainAutograd recording;
  const c10::NoGradGuard of_first_order;
  const auto& graph = *static_cast<const PrivateGraph*>(saved.const_data_ptr());
  const AttentionInputs inputs = {query, key, value, mask.value_or(at::Tensor())};
  autograd::edge_list ends;
  graph.result.storage().set_data_ptr_noswap(borrowed_from(result));
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].defined()) graph.operands[i].storage().set_data_ptr_noswap(borrowed_from(inputs[i]));
    if (wanted[i]) ends.push_back(autograd::impl::gradient_edge(graph.operands[i]));
  }
  const autograd::variable_list found = autograd::Engine::get_default_engine().execute(
      {autograd::impl::gradient_edge(graph.result)}, {alias_of(gradient)}, /*keep_graph=*/true,
      /*create_graph=*/false, /*accumulate_grad=*/false, ends);
  AttentionInputs gradients;
  auto next = found.begin();
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (wanted[i]) gradients[i] = laid_out_like(inputs[i], *next++);
  }
  return std::tuple_cat(std::move(gradients));
}

struct AttentionOperators {
  c10::TypedOperatorHandle<decltype(attend_privately)> forward;
  c10::TypedOperatorHandle<decltype(differentiate_privately)> backward;
};
const AttentionOperators& attention_operators();

struct AttentionNode final : autograd::Node {
  using Node::Node;

  std::string name() const override { return "ScaledDotProductAttentionBackward"; }
  void release_variables() override {
    for (autograd::SavedVariable& each : saved) each.reset_data();
  }

  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    if (!gradients[0].defined()) return autograd::variable_list(num_outputs());
    Choice wanted{};
    for (std::size_t i = 0; i < wanted.size(); ++i) wanted[i] = task_should_compute_output(i);
    const auto at = [&](int position) { return saved[position].unpack(getptr()); };
    auto [query, key, value, mask] = attention_operators().backward.call(
        gradients[0], at(0), at(1), at(2), at(3).defined() ? Mask(at(3)) : std::nullopt, at(4), at(5),
        wanted);
    return {std::move(query), std::move(key), std::move(value), std::move(mask)};
  }

  std::vector<autograd::SavedVariable> saved;  // the operands, and then the results
};

ResultAndGraph attend_with_history(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                   const Mask& mask, double dropout, bool is_causal,
                                   std::optional<double> scale, bool shares_keys, Choice wanted) {
  const AttentionInputs inputs = {query, key, value, mask.value_or(at::Tensor())};
  const auto [result, graph] = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    return attention_operators().forward.call(query, key, value, mask, dropout, is_causal, scale, shares_keys,
                                              wanted);
  }();
  const auto node =
      make_node<AttentionNode>(autograd::collect_next_edges(inputs[0], inputs[1], inputs[2], inputs[3]));
  autograd::impl::set_gradient_edge(result, {node, node->add_input_metadata(result)});
  for (const at::Tensor& input : inputs) node->saved.emplace_back(input, /*is_output=*/false);
  node->saved.emplace_back(result, /*is_output=*/true);
  node->saved.emplace_back(graph, /*is_output=*/false);
  return {result, graph};
}

const AttentionOperators& attention_operators() {
  static const AttentionOperators operators = [] {
    // Never removed: the dispatcher may be destroyed first.
    auto& library =
        *new torch::Library(torch::Library::FRAGMENT, "torchtrace", std::nullopt, __FILE__, __LINE__);
    library.def(
        "saving_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool "
        "is_causal, "
        "float? scale, bool enable_gqa, bool[4] output_mask) -> (Tensor, Tensor)",
        {at::Tag::nondeterministic_seeded});
    library.def(
        "saved_attention_backward(Tensor gradient, Tensor query, Tensor key, Tensor value, Tensor? "
        "attn_mask, "
        "Tensor result, Tensor saved, bool[4] output_mask) -> (Tensor, Tensor, Tensor, Tensor)");
    library.impl("saving_attention", c10::DispatchKey::CUDA, attend_privately);
    library.impl("saving_attention", c10::DispatchKey::Autograd, attend_with_history);
    library.impl("saved_attention_backward", c10::DispatchKey::CUDA, differentiate_privately);
    // PyTorch's fused kernels have no second derivative either.
    library.impl("saved_attention_backward", c10::DispatchKey::Autograd,
                 autograd::autogradNotImplementedFallback());
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    return AttentionOperators{
        dispatcher.findSchemaOrThrow("torchtrace::saving_attention", "").typed<decltype(attend_privately)>(),
        dispatcher.findSchemaOrThrow("torchtrace::saved_attention_backward", "")
            .typed<decltype(differentiate_privately)>()};
  }();
  return operators;
}

}  // namespace

at::Tensor attend_and_save(Stack arguments) {
  Choice wanted{};
  for (std::size_t i = 0; i < wanted.size(); ++i)
    wanted[i] = is_given(arguments[i]) && arguments[i].toTensor().requires_grad();
  arguments.emplace_back(wanted);
  attention_operators().forward.callBoxed(arguments);
  return std::move(arguments[0]).toTensor();
}

}  // namespace torchtrace
