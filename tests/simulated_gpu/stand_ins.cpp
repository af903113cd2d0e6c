#include "stand_ins.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>

#include <cmath>
#include <map>
#include <string_view>

namespace simulated_gpu {
namespace {

using torch::jit::Stack;

// By name. One that the operator lacks is None, as is an undefined tensor.
struct Arguments {
  const c10::FunctionSchema& schema;
  const Stack& values;

  c10::IValue operator[](std::string_view name) const {
    const std::optional<int> position = schema.argumentIndexWithName(name);
    if (!position || (values[*position].isTensor() && !values[*position].toTensor().defined())) return {};
    return values[*position];
  }
  at::Tensor tensor(std::string_view name) const {
    return (*this)[name].toOptional<at::Tensor>().value_or(at::Tensor());
  }
  std::vector<std::int64_t> sizes(std::string_view name) const { return (*this)[name].toIntVector(); }
};

struct Attended {
  at::Tensor query, key, value;  // each with a head for each of the query's
  double scale;
  at::Tensor weights;
  at::Tensor kept;  // what dropout multiplies them by

  Attended(const Arguments& given, std::int64_t seed)
      : query(given.tensor("query")),
        key(given.tensor("key").repeat_interleave(query.size(1) / given.tensor("key").size(1), 1)),
        value(given.tensor("value").repeat_interleave(query.size(1) / given.tensor("value").size(1), 1)),
        scale(given["scale"].toOptional<double>().value_or(1 / std::sqrt(query.size(3)))) {
    at::Tensor scores = query.matmul(key.mT()) * scale;
    if (!given["attn_bias"].isNone()) scores += given.tensor("attn_bias");
    if (given["is_causal"].toBool())
      scores.masked_fill_(at::ones({query.size(2), key.size(2)}, c10::kBool).triu(1), -INFINITY);
    weights = at::_safe_softmax(scores, -1);
    const double dropped = given["dropout_p"].toDouble();
    kept = (at::rand(weights.sizes(), at::detail::createCPUGenerator(seed)) >= dropped) / (1 - dropped);
  }
};

// The seed of the dropout travels to the backward pass in the place of the rows' log-sum-exp.
Stack attention(const Arguments& given) {
  const at::Tensor seed = at::randint(1 << 20, {});
  const Attended heads(given, seed.item<std::int64_t>());
  return {(heads.weights * heads.kept).matmul(heads.value), seed};
}

Stack attention_gradients(const Arguments& given) {
  const Attended heads(given, given.tensor("logsumexp").flatten()[0].item<std::int64_t>());
  const at::Tensor& gradient = given.values[0].toTensor();
  const at::Tensor of_scores = heads.weights * (gradient.matmul(heads.value.mT()) * heads.kept -
                                                (gradient * given.tensor("out")).sum(-1, true));
  const auto of_shared = [&](const at::Tensor& each, const char* name) {
    return each.unflatten(1, {given.tensor(name).size(1), -1}).sum(2);
  };
  return {of_scores.matmul(heads.key) * heads.scale,
          of_shared(of_scores.mT().matmul(heads.query) * heads.scale, "key"),
          of_shared((heads.weights * heads.kept).mT().matmul(gradient), "value"), of_scores};
}

Stack convolution(const Arguments& given) {
  const at::Tensor input = given.tensor("self");
  const bool is_transposed = !given["output_padding"].isNone();
  return {at::convolution(input, given.tensor("weight"), given.tensor("bias"), given.sizes("stride"),
                          given.sizes("padding"), given.sizes("dilation"), is_transposed,
                          is_transposed ? given.sizes("output_padding") : std::vector<std::int64_t>{0},
                          given["groups"].toOptional<std::int64_t>().value_or(input.size(1)))};
}

template <typename... Tensors>
Stack stack_of(const std::tuple<Tensors...>& results) {
  return std::apply([](const auto&... each) { return Stack{each...}; }, results);
}

Stack batch_norm(const Arguments& given) {
  return stack_of(at::native_batch_norm(
      given.tensor("input"), given.tensor("weight"), given.tensor("bias"), given.tensor("running_mean"),
      given.tensor("running_var"), given["training"].toBool(), given["exponential_average_factor"].toDouble(),
      given["epsilon"].toDouble()));
}

Stack batch_norm_gradients(const Arguments& given) {
  return stack_of(at::native_batch_norm_backward(given.tensor("grad_output"), given.tensor("input"),
                                                 given.tensor("weight"), {}, {}, given.tensor("save_mean"),
                                                 given.tensor("save_var"), true, given["epsilon"].toDouble(),
                                                 {true, true, true}));
}

Stack rms_norm_gradients(const Arguments& given) {
  const at::Tensor scale = given.tensor("rstd").reshape({-1, 1});
  const at::Tensor normalized = given.tensor("input").reshape({scale.size(0), -1}) * scale;
  const at::Tensor gradient = given.tensor("grad_out").reshape_as(normalized);
  const at::Tensor weighted =
      given["weight"].isNone() ? gradient : gradient * given.tensor("weight").flatten();
  return {(weighted - normalized * (weighted * normalized).mean(1, true)) * scale,
          (gradient * normalized).sum(0)};
}

Stack histogram(const Arguments& given) {
  return {given.tensor("self")
              .to(c10::kDouble)
              .histc(given["bins"].toInt(), given["min"].toScalar(), given["max"].toScalar())};
}

// For the operators that the CPU has no kernel for, or none for all the dtypes.
const std::map<std::string_view, Stack (*)(const Arguments&)> kStandIns = {
    {"aten::_conv_depthwise2d", convolution},
    {"aten::_fused_rms_norm_backward", rms_norm_gradients},
    {"aten::_scaled_dot_product_cudnn_attention", attention},
    {"aten::_scaled_dot_product_cudnn_attention_backward", attention_gradients},
    {"aten::_scaled_dot_product_efficient_attention", attention},
    {"aten::_scaled_dot_product_efficient_attention_backward", attention_gradients},
    {"aten::_scaled_dot_product_flash_attention", attention},
    {"aten::_scaled_dot_product_flash_attention_backward", attention_gradients},
    {"aten::cudnn_batch_norm", batch_norm},
    {"aten::cudnn_batch_norm_backward", batch_norm_gradients},
    {"aten::cudnn_convolution", convolution},
    {"aten::cudnn_convolution_transpose", convolution},
    {"aten::histc", histogram},
};

}  // namespace

void compute(const c10::OperatorHandle& op, Stack& stack) {
  const auto found = kStandIns.find(op.schema().name());
  if (found == kStandIns.end()) return op.callBoxed(stack);
  stack = found->second({op.schema(), stack});
}

}  // namespace simulated_gpu
