#include "ops/table.h"

#include <map>
#include <ranges>
#include <stdexcept>
#include <string>

#include "ops/size_rules.h"
#include "ops/view_rules.h"

namespace torchtrace {
namespace {

using enum OperatorFacts::Trait;
using namespace size_rules;

constexpr OperatorRow view(std::string_view names, ViewRule rule, unsigned traits = 0) {
  return {names, nullptr, traits, rule};
}

constexpr unsigned kChecksIndices = kChecksData | kAssertsOnDevice;

// clang-format off
constexpr OperatorRow kRows[] = {
    // Elementwise, though PyTorch doesn't tag them so. Those that it does need no row.
    {"__ilshift__ __irshift__ _dirichlet_grad _prelu_kernel _standard_gamma bernoulli cauchy complex "
     "exponential fill floor_divide geometric hardswish log_normal logical_* masked_fill native_dropout "
     "leaky_relu polar random uniform zero", elementwise, kElementwise},
    {"binomial poisson bernoulli. bernoulli.out bernoulli.Tensor masked_fill.Tensor", elementwise,
     kElementwise | kChecksData},
    {"hardtanh isnan relu rsub", elementwise, kElementwise | kDelegates},
    {"clip divide float_power multiply subtract true_divide __and__ __or__ __xor__ where", elementwise,
     kTakesAnyNumber},
    {"normal.Tensor_Tensor* normal.float_Tensor*", elementwise, kChecksData},
    {"copy", copy},

    // New tensors.
    {"full new_full scalar_tensor", as_given, kTakesAnyNumber},
    {"full_like", like_first, kTakesAnyNumber},
    {"empty empty_strided new_empty new_empty_strided new_ones new_zeros ones rand randint randn zeros", as_given},
    {"_to_copy empty_like lift_fresh_copy ones_like rand_like randint_like randn_like zeros_like", like_first},
    {"arange", arange},
    {"eye", eye},

    // Moving elements.
    {"cat", concatenate},
    {"stack", stack},
    {"_stack", stack, kDelegates},
    {"repeat", repeat},
    {"roll", like_first, kDelegates},
    {"tril triu sort", like_first},
    {"flip", like_first, kOnMiniatures},
    {"constant_pad_nd", pad},
    {"reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
     "replication_pad3d", pad, kNotStructured},
    {"pixel_shuffle pixel_unshuffle", pixel_shuffle, kNotStructured},
    {"narrow_copy reflection_pad* replication_pad*", nullptr, kNotStructured},
    {"diagonal_scatter select_scatter slice_scatter view_copy", nullptr, kSeesStorage},
    {"as_strided_copy as_strided_scatter", nullptr, kSeesStorage | kChecksData},

    // Indexing.
    {"embedding", embedding, kChecksIndices},
    {"index_select", index_select, kChecksIndices | kOnMiniatures},
    {"gather", gather, kChecksIndices},
    {"index", index, kChecksIndices | kDynamicShape},
    {"_unsafe_index", index, kChecksIndices},
    {"index_add index_copy index_fill index_reduce scatter scatter_add scatter_reduce", like_first, kChecksIndices},
    {"index_fill.int_Tensor", like_first, kChecksIndices | kWorksOnHost},
    {"_index_put_impl index_put masked_scatter put", like_first, kChecksData},
    {"searchsorted", like_second, kChecksData},
    {"bucketize", like_first},
    {"one_hot", one_hot, kChecksData | kKeptWhole},
    {"repeat_interleave", repeat_interleave, kChecksData},

    // Reductions.
    {"all amax amin aminmax any argmax argmin linalg_vector_norm logsumexp mean sum", reduction},
    {"count_nonzero max median min nansum", reduction, kOnMiniatures},
    {"mode nanmedian", reduction, kOnMiniatures | kWorksOnHost},
    {"std std_mean var var_mean", reduction, kOnMiniatures},
    {"prod", reduction, kDelegates},
    {"_log_softmax _safe_softmax _softmax cummax cummin cumprod cumsum", like_first},
    {"_logcumsumexp", like_first, kOnMiniatures},
    {"topk", top_k},
    {"histc", histogram, kChecksData},
    {"huber_loss mse_loss smooth_l1_loss binary_cross_entropy_with_logits", loss},
    {"binary_cross_entropy", loss, kChecksData},
    {"nll_loss_forward nll_loss2d_forward", class_loss, kChecksIndices},

    // Products and layers.
    {"bmm mm mv", product},
    {"dot vdot", product, kOnMiniatures},
    {"matmul", product, kKeptWhole},
    {"addmm addmv baddbmm", product_plus},
    {"_grouped_mm", grouped_product, kChecksData},
    {"convolution", convolution},
    {"_scaled_dot_product_flash_attention_for_cpu", attention, kOnMiniatures | kSureLayout},
    {"scaled_dot_product_attention", whole_attention, kWholeOnGpu},
    {"saving_attention", saving_attention, kSureLayout | kWorksOnHost},
    {"gru lstm rnn_relu rnn_tanh", recurrence, kKeptWhole},
    {"_fused_rms_norm native_layer_norm", layer_norm},
    {"cudnn_batch_norm native_batch_norm", batch_norm, kOnMiniatures},
    {"native_group_norm", group_norm},
    {"_weight_norm_interface", weight_norm, kOnMiniatures},
    {"glu", gated},
    {"log_sigmoid_forward", like_first},
    {"avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices", pool},
    {"max_pool1d", pool, kKeptWhole},
    {"_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d", resample},
    {"upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d "
     "upsample_nearest3d upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa "
     "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", resample, kKeptWhole},
    {"grid_sampler_2d", grid_sample, kOnMiniatures},

    // What derivatives and optimizers call.
    {"_prelu_kernel_backward elu_backward hardsigmoid_backward hardswish_backward hardtanh_backward "
     "leaky_relu_backward mish_backward softplus_backward", elementwise, kElementwise},
    {"_log_softmax_backward_data _softmax_backward_data", like_first},
    {"adaptive_max_pool2d_backward avg_pool2d_backward avg_pool3d_backward glu_backward "
     "max_pool2d_with_indices_backward max_pool3d_with_indices_backward nll_loss_backward", like_second},
    {"_adaptive_avg_pool2d_backward binary_cross_entropy_backward huber_loss_backward log_sigmoid_backward "
     "mse_loss_backward nll_loss2d_backward smooth_l1_loss_backward", like_second, kOnMiniatures},
    {"convolution_backward native_group_norm_backward native_layer_norm_backward", layer_gradients},
    {"native_batch_norm_backward", layer_gradients, kOnMiniatures},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", attention_gradients, kOnMiniatures},
    {"saved_attention_backward", saved_attention_gradients, kSureLayout | kWorksOnHost},
    {"_foreach_norm", single_numbers, kSureLayout},
    {"embedding_dense_backward", table_gradient},
    {"select_backward slice_backward", like_input_sizes, kDelegates},
    {"_fused_adagrad _fused_adam _fused_adamw _fused_sgd", nullptr, kTakesAnyNumber},

    // Views.
    view("alias detach", view_rules::alias),
    view("view _unsafe_view", view_rules::reshape),
    view("view.dtype view_as_complex", nullptr, kChecksData),
    view("_reshape_alias", view_rules::as_strided),
    view("as_strided", view_rules::as_strided, kChecksData | kSeesStorage),
    view("expand", view_rules::expand),
    view("permute", view_rules::permute),
    view("t transpose", view_rules::transpose),
    view("slice", view_rules::slice),
    view("select", view_rules::select),
    view("squeeze", view_rules::squeeze),
    view("unsqueeze", view_rules::unsqueeze),
    view("split split_with_sizes", view_rules::split),
    view("unbind", view_rules::unbind),
    view("unfold", view_rules::unfold),
    view("diagonal", view_rules::diagonal),

    {"_jagged_* _nested_* _pack_padded_sequence _padded_dense_* _to_sparse* _unique* bincount from_file "
     "linalg_lstsq masked_select nonzero unique_*", nullptr, kDynamicShape},
    {"_assert* _cholesky* _ctc_loss _embedding_bag* _functional_assert* _histogramdd* "
     "_linalg_check_errors _linalg_eig* _linalg_svd _unsafe_index* _unsafe_masked_index* cholesky* "
     "embedding* fake_quantize* fractional_max_pool* histogram index* linalg_eig* linalg_ldl_solve "
     "linalg_lu_solve linalg_pinv lu_unpack max_unpool* multi_margin_loss multilabel_margin_loss* "
     "multinomial nll_loss* segment_reduce take", nullptr, kChecksData},
};
// clang-format on

using Index = std::map<std::string, const OperatorRow*, std::less<>>;

Index index_rows() {
  Index index;
  for (const OperatorRow& row : kRows) {
    for (const auto word : row.names | std::views::split(' ')) {
      if (!index.try_emplace({word.begin(), word.end()}, &row).second)
        throw std::logic_error("an operator has two rows: " + std::string(word.begin(), word.end()));
    }
  }
  return index;
}

}  // namespace

const OperatorRow* find_row(std::string_view name, std::string_view overload) {
  static const Index index = index_rows();
  std::string key = std::string(name).append(".").append(overload);
  for (const std::string_view exact : {std::string_view(key), name}) {
    if (const auto found = index.find(exact); found != index.end()) return found->second;
  }
  for (; !key.empty(); key.pop_back()) {
    if (const auto found = index.find(key + "*"); found != index.end()) return found->second;
  }
  return nullptr;
}

}  // namespace torchtrace
