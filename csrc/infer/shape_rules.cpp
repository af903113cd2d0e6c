// Most rules state only the sizes of the results. Dtypes and layouts, which vary with the device and with
// PyTorch's version, come from running the real kernel on miniatures. Shrinking hides a mismatch of sizes,
// so a rule checks those itself.
#include "infer/shape_rules.h"

#include <ATen/native/ConvUtils.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <string_view>

#include "infer/dataless.h"
#include "infer/trial.h"

namespace torchtrace {
namespace {

using Form = OperatorFacts::Form;
using Results = std::optional<Stack>;

Shape shape_of(const at::Tensor& tensor) { return tensor.sizes().vec(); }

Shape shrunk(Shape shape) {
  for (std::int64_t& size : shape) size = std::min<std::int64_t>(size, 2);
  return shape;
}

OperatorCall with_argument(OperatorCall call, int index, c10::IValue value) {
  call.args[index] = std::move(value);
  return call;
}

bool is_given(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

// Whether the optional tensors from `first` to `last` all have this shape.
bool have_shape(const OperatorCall& call, int first, int last, c10::IntArrayRef shape) {
  return std::all_of(call.args.begin() + first, call.args.begin() + last + 1, [&](const c10::IValue& value) {
    return !is_given(value) || value.toTensor().sizes() == shape;
  });
}

// Widens `shape` to cover `other`; false if they don't broadcast.
bool broadcast(Shape& shape, c10::IntArrayRef other) {
  if (other.size() > shape.size()) shape.insert(shape.begin(), other.size() - shape.size(), 1);
  auto size = shape.end() - std::ssize(other);
  for (const std::int64_t wanted : other) {
    if (*size == 1) *size = wanted;
    if (wanted != 1 && wanted != *size) return false;
    ++size;
  }
  return true;
}

Results elementwise(const OperatorCall& call) {
  Shape shape;
  bool is_valid = true;
  for (std::size_t i = 0; i < call.args.size(); ++i) {
    if (call.op.schema().arguments()[i].is_out()) continue;
    for_each_tensor(call.args[i],
                    [&](const at::Tensor& input) { is_valid &= broadcast(shape, input.sizes()); });
  }
  for (const int index : call.facts->written) {
    for_each_tensor(call.args[index], [&](const at::Tensor& target) {
      is_valid &= shape_of(target) == shape || (call.facts->form == Form::Out && target.numel() == 0);
    });
  }
  return is_valid ? run_on_miniatures(call, {shape}) : std::nullopt;
}

Results copy(const OperatorCall& call) {
  const at::Tensor& target = call.tensor(0);
  Shape shape = shape_of(target);
  if (!broadcast(shape, call.tensor(1).sizes()) || shape != shape_of(target)) return std::nullopt;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] > 1 && target.strides()[dim] == 0) return std::nullopt;
  }
  if (call.tensor(1).is_meta() && !target.is_meta()) return std::nullopt;
  return Stack{target};
}

Results same_shape(const OperatorCall& call) { return run_on_miniatures(call, {shape_of(call.tensor(0))}); }

// Over `dim`, or over everything if the overload has none.
Results reduction(const OperatorCall& call) {
  const at::Tensor& input = call.tensor(0);
  if (input.numel() == 0) return std::nullopt;
  const c10::IValue* dim = call.named("dim");
  const c10::IValue* keepdim = call.named("keepdim");
  Shape dims;
  if (dim != nullptr && !dim->isNone()) dims = dim->isInt() ? Shape{dim->toInt()} : dim->toIntVector();
  Shape shape;
  for (std::int64_t i = 0; i < input.dim(); ++i) {
    const bool is_reduced =
        dims.empty() || std::ranges::count(dims, i) + std::ranges::count(dims, i - input.dim()) > 0;
    if (!is_reduced) shape.push_back(input.size(i));
    if (is_reduced && keepdim != nullptr && keepdim->toBool()) shape.push_back(1);
  }
  return run_on_miniatures(call, {shape});
}

Results dot(const OperatorCall& call) {
  return have_shape(call, 1, 1, call.tensor(0).sizes()) ? run_on_miniatures(call, {Shape{}}) : std::nullopt;
}

Results index_select(const OperatorCall& call) {
  Shape shape = shape_of(call.tensor(0));
  if (shape.empty()) return std::nullopt;
  shape[c10::maybe_wrap_dim(call.args[1].toInt(), std::ssize(shape))] = call.tensor(2).numel();
  return run_on_miniatures(call, {shape});
}

// (left, right, offsets, bias, out_dtype). Only for rows that are dealt out to a stack of matrices.
Results grouped_mm(const OperatorCall& call) {
  constexpr std::int64_t kRowAlignment = 16;  // bytes; the kernels pad other rows, or reject them
  const at::Tensor& left = call.tensor(0);
  const at::Tensor& right = call.tensor(1);
  if (left.dim() != 2 || right.dim() != 3 || !is_given(call.args[2]) || !call.args[4].isNone() ||
      left.size(1) != right.size(1) || left.scalar_type() != right.scalar_type() ||
      right.size(2) * left.element_size() % kRowAlignment != 0) {
    return std::nullopt;
  }
  return Stack{make_dataless({left.size(0), right.size(2)}, left.scalar_type(), left.device(),
                             c10::MemoryFormat::Contiguous)};
}

// The number of rows in the table, which can be huge, decides nothing about the results.
Results embedding_bag(const OperatorCall& call) {
  const at::Tensor& table = call.tensor(0);
  if (table.dim() != 2 || table.size(0) <= 2) return std::nullopt;
  return run_on_scratch(with_argument(call, 0, table.slice(0, 0, 2)));
}

// (repeats, output_size) -> indices
Results repeat_interleave(const OperatorCall& call) {
  const at::Tensor& repeats = call.tensor(0);
  const std::int64_t size = call.args[1].toInt();
  const bool is_index = repeats.scalar_type() == c10::kLong || repeats.scalar_type() == c10::kInt;
  if (!is_index || repeats.dim() != 1 || repeats.numel() == 0 || size < 0) return std::nullopt;
  return Stack{make_dataless({size}, repeats.scalar_type(), repeats.device(), c10::MemoryFormat::Contiguous)};
}

// (input, normalized_shape, weight, bias, eps) -> (output, mean, rstd)
Results layer_norm(const OperatorCall& call) {
  const Shape shape = shape_of(call.tensor(0));
  const Shape normalized = call.args[1].toIntVector();
  if (normalized.size() > shape.size() ||
      !std::equal(normalized.rbegin(), normalized.rend(), shape.rbegin()) ||
      !have_shape(call, 2, 3, normalized)) {
    return std::nullopt;
  }
  Shape statistics = shape;
  std::fill_n(statistics.rbegin(), normalized.size(), 1);
  return run_on_miniatures(with_argument(call, 1, shrunk(normalized)), {shape, statistics});
}

// (input, weight, bias, running_mean, running_var, ...) -> (output, mean, invstd)
Results batch_norm(const OperatorCall& call) {
  const Shape shape = shape_of(call.tensor(0));
  if (shape.size() < 2 || !have_shape(call, 1, 4, {shape[1]})) return std::nullopt;
  return run_on_miniatures(call, {shape, {shape[1]}});
}

// (input, weight, bias, batch, channels, area, groups, eps) -> (output, mean, rstd)
Results group_norm(const OperatorCall& call) {
  const Shape shape = shape_of(call.tensor(0));
  const std::int64_t groups = call.args[6].toInt();
  if (shape.size() < 2 || groups <= 0 || shape[1] % groups != 0 || !have_shape(call, 1, 2, {shape[1]})) {
    return std::nullopt;
  }
  const Shape small = shrunk(shape);
  OperatorCall miniature = call;
  miniature.args[3] = small[0];
  miniature.args[4] = small[1];
  miniature.args[5] = c10::multiply_integers(small.begin() + 2, small.end());
  miniature.args[6] = std::min<std::int64_t>(groups, 2);
  return run_on_miniatures(miniature, {shape, {shape[0], groups}});
}

// (v, g, dim) -> (weight, norms)
Results weight_norm(const OperatorCall& call) {
  return run_on_miniatures(call, {shape_of(call.tensor(0)), shape_of(call.tensor(1))});
}

// (query, key, value, ...) -> (output, logsumexp)
Results attention(const OperatorCall& call) {
  const Shape query = shape_of(call.tensor(0));
  const Shape key = shape_of(call.tensor(1));
  if (query.size() != 4 || key.size() != 4 || key[3] != query[3] || key[1] == 0 || query[1] % key[1] != 0 ||
      !have_shape(call, 2, 2, key)) {
    return std::nullopt;
  }
  return run_on_miniatures(call, {query, {query[0], query[1], query[2]}});
}

Results adaptive_pool(const OperatorCall& call) {
  Shape shape = shape_of(call.tensor(0));
  const Shape pooled = call.args[1].toIntVector();
  if (pooled.size() > shape.size()) return std::nullopt;
  std::copy(pooled.rbegin(), pooled.rend(), shape.rbegin());
  return run_on_miniatures(with_argument(call, 1, shrunk(pooled)), {shape});
}

Results pad(const OperatorCall& call) {
  Shape shape = shape_of(call.tensor(0));
  const Shape padding = call.args[1].toIntVector();
  if (padding.size() > 2 * shape.size()) return std::nullopt;
  const bool reflects = call.facts->name.starts_with("reflection");
  for (std::size_t i = 0; i < padding.size(); ++i) {
    const std::size_t dim = shape.size() - 1 - i / 2;
    if (reflects && padding[i] >= call.tensor(0).sizes()[dim]) return std::nullopt;
    shape[dim] += padding[i];
  }
  return run_on_miniatures(with_argument(call, 1, Shape(padding.size(), 0)), {shape});
}

Results pixel_shuffle(const OperatorCall& call) {
  Shape shape = shape_of(call.tensor(0));
  const std::int64_t factor = call.args[1].toInt();
  if (shape.size() < 3 || factor <= 0) return std::nullopt;
  const bool gathers = call.facts->name == "pixel_unshuffle";
  for (std::size_t i = 0; i < 3; ++i) {
    std::int64_t& size = shape[shape.size() - 3 + i];
    const std::int64_t scale = i == 0 ? factor * factor : factor;
    const bool grows = (i == 0) == gathers;
    if (!grows && size % scale != 0) return std::nullopt;
    size = grows ? size * scale : size / scale;
  }
  return run_on_miniatures(with_argument(call, 1, 1), {shape});
}

Results grid_sample(const OperatorCall& call) {
  const Shape input = shape_of(call.tensor(0));
  const Shape grid = shape_of(call.tensor(1));
  if (input.size() != 4 || grid.size() != 4 || grid[0] != input[0] || grid[3] != 2) return std::nullopt;
  return run_on_miniatures(call, {{input[0], input[1], grid[1], grid[2]}});
}

// The layout depends on the back end, and that on the real sizes, so miniatures would mislead.
Results convolution(const OperatorCall& call) {
  at::Tensor input = call.tensor(0);
  at::Tensor weight = call.tensor(1);
  const std::optional<at::Tensor> bias = call.args[2].toOptional<at::Tensor>();
  const bool transposed = call.args[6].toBool();
  const std::int64_t groups = call.args[8].toInt();
  const auto is_like_input = [&](const at::Tensor& tensor) {
    return tensor.scalar_type() == input.scalar_type() && tensor.device() == input.device();
  };
  if (weight.dim() < 3 || input.numel() == 0 || weight.numel() == 0 || !input.is_floating_point() ||
      !is_like_input(weight) || (bias && bias->defined() && !is_like_input(*bias))) {
    return std::nullopt;
  }
  const auto spatial = static_cast<std::size_t>(weight.dim() - 2);
  const auto per_dimension = [&](int index) {
    const Shape values = call.args[index].toIntVector();
    return values.size() == 1 ? Shape(spatial, values[0]) : values;
  };
  const Shape stride = per_dimension(3);
  const Shape padding = per_dimension(4);
  const Shape dilation = per_dimension(5);
  const Shape extra = per_dimension(7);
  // This also checks the arguments.
  const at::native::ConvBackend backend = at::native::select_conv_backend(
      input, weight, bias, c10::fromIntArrayRefSlow(stride), c10::fromIntArrayRefSlow(padding),
      c10::fromIntArrayRefSlow(dilation), transposed, c10::fromIntArrayRefSlow(extra), groups, std::nullopt);

  Shape shape{input.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
  for (std::size_t i = 0; i < spatial; ++i) {
    const std::int64_t size = input.sizes()[i + 2];
    const std::int64_t reach = dilation[i] * (weight.sizes()[i + 2] - 1) + 1 - 2 * padding[i];
    shape.push_back(transposed ? (size - 1) * stride[i] + reach + extra[i] : (size - reach) / stride[i] + 1);
    if (shape.back() <= 0 || (transposed && extra[i] >= std::max(stride[i], dilation[i])))
      return std::nullopt;
  }
  // One dimension is computed as two.
  if (spatial == 1) {
    input = input.contiguous().unsqueeze(2);
    weight = weight.unsqueeze(2);
    shape.insert(shape.begin() + 2, 1);
  }
  const c10::MemoryFormat format = at::native::_determine_backend_memory_format(input, weight, backend);
  const at::Tensor output = make_dataless(shape, input.scalar_type(), input.device(), format);
  return Stack{spatial == 1 ? output.squeeze(2) : output};
}

// For the factories, whose arguments are small however large their result.
Results fill_out(const OperatorCall& call, const OperatorCall& miniature, const Shape& shape) {
  return call.args.back().toTensor().numel() == 0 ? run_on_miniatures(miniature, {shape}) : std::nullopt;
}

Results eye(const OperatorCall& call) {
  OperatorCall miniature = call;
  const Shape shape{call.args[0].toInt(), call.args[call.args.size() - 2].toInt()};
  for (std::size_t i = 0; i + 1 < call.args.size(); ++i) {
    miniature.args[i] = std::min<std::int64_t>(call.args[i].toInt(), 2);
  }
  return fill_out(call, miniature, shape);
}

// Only for counting up by whole numbers; the kernels round other ranges each in its own way.
Results arange(const OperatorCall& call) {
  constexpr std::int64_t kExactLimit = std::int64_t{1} << 52;
  const auto is_modest = [](const c10::IValue& value) {
    return value.isInt() && value.toInt() > -kExactLimit && value.toInt() < kExactLimit;
  };
  if (call.args.size() != 4 || !std::all_of(call.args.begin(), call.args.end() - 1, is_modest))
    return std::nullopt;
  const std::int64_t start = call.args[0].toInt();
  const std::int64_t step = call.args[2].toInt();
  const std::int64_t length = call.args[1].toInt() - start;
  if (step <= 0 || length <= step) return std::nullopt;
  return fill_out(call, with_argument(call, 1, start + 2 * step), {(length + step - 1) / step});
}

// Once it is told how many classes there are, it reads its indices only to check them.
Results one_hot(const OperatorCall& call) {
  const at::Tensor& indices = call.tensor(0);
  if (call.args[1].toInt() <= 0 || indices.scalar_type() != c10::kLong) return std::nullopt;
  Shape shape = shape_of(indices);
  shape.push_back(call.args[1].toInt());
  return Stack{make_dataless(shape, c10::kLong, indices.device(), c10::MemoryFormat::Contiguous)};
}

// On the CPU it has a shortcut for when nobody will need the indices.
Results max_pool1d(const OperatorCall& call) {
  const at::Tensor& input = call.tensor(0);
  const bool needs_indices = input.requires_grad() && c10::GradMode::is_enabled();
  if (needs_indices || !input.is_cpu() || !input.is_floating_point()) return std::nullopt;
  Stack stack = call.args;
  c10::Dispatcher::singleton().findSchemaOrThrow("aten::max_pool1d_with_indices", "").callBoxed(stack);
  return Stack{make_dataless(stack[0].toTensor().sizes(), input.scalar_type(), input.device(),
                             c10::MemoryFormat::Contiguous)};
}

struct ShapeRule {
  std::string_view name;
  Results (*apply)(const OperatorCall&);
  Form form = Form::Functional;
};

constexpr ShapeRule kShapeRules[] = {
    {"_adaptive_avg_pool2d", adaptive_pool},
    {"_adaptive_avg_pool3d", adaptive_pool},
    {"_embedding_bag", embedding_bag},
    {"_embedding_bag_forward_only", embedding_bag},
    {"_grouped_mm", grouped_mm},
    {"_logcumsumexp", same_shape},
    {"_scaled_dot_product_flash_attention_for_cpu", attention},
    {"_weight_norm_interface", weight_norm},
    {"arange", arange, Form::Out},
    {"convolution", convolution},
    {"copy", copy, Form::InPlace},
    {"count_nonzero", reduction},
    {"dot", dot},
    {"eye", eye, Form::Out},
    {"flip", same_shape},
    {"grid_sampler_2d", grid_sample},
    {"index_select", index_select},
    {"max", reduction},
    {"median", reduction},
    {"min", reduction},
    {"mode", reduction},
    {"nanmedian", reduction},
    {"nansum", reduction},
    {"native_batch_norm", batch_norm},
    {"native_group_norm", group_norm},
    {"native_layer_norm", layer_norm},
    {"pixel_shuffle", pixel_shuffle},
    {"pixel_unshuffle", pixel_shuffle},
    {"reflection_pad1d", pad},
    {"reflection_pad2d", pad},
    {"reflection_pad3d", pad},
    {"repeat_interleave", repeat_interleave},
    {"replication_pad1d", pad},
    {"replication_pad2d", pad},
    {"replication_pad3d", pad},
    {"std", reduction},
    {"std_mean", reduction},
    {"var", reduction},
    {"var_mean", reduction},
    {"vdot", dot},
};

}  // namespace

std::optional<Stack> apply_shape_rule(const OperatorCall& call) {
  const OperatorFacts& facts = *call.facts;
  for (const ShapeRule& rule : kShapeRules) {
    if (rule.name == facts.name && rule.form == facts.form) return rule.apply(call);
  }
  return std::nullopt;
}

std::optional<Stack> apply_elementwise_rule(const OperatorCall& call) {
  return call.facts->is_elementwise ? elementwise(call) : std::nullopt;
}

std::optional<Stack> apply_composite_rule(const OperatorCall& call) {
  if (call.facts->name == "one_hot") return one_hot(call);
  return call.facts->name == "max_pool1d" ? max_pool1d(call) : std::nullopt;
}

std::optional<Stack> allocate_dataless(const OperatorCall& call) {
  const bool is_strided = call.facts->name == "empty_strided";
  if ((!is_strided && call.facts->name != "empty") || call.facts->form != Form::Functional)
    return std::nullopt;

  const auto dtype =
      call.named("dtype")->toOptional<c10::ScalarType>().value_or(c10::get_default_dtype_as_scalartype());
  if (call.named("layout")->toOptional<c10::Layout>().value_or(c10::kStrided) != c10::kStrided ||
      c10::isQIntType(dtype) || call.named("pin_memory")->toOptional<bool>().value_or(false)) {
    throw Refused(Refusal::Kind::Unsupported, "it makes a sparse, quantized or pinned tensor");
  }
  c10::Device device = call.device();
  if (device.is_cpu() || device.is_meta()) {
    device = device.type();
  } else if (!device.has_index()) {
    device = c10::impl::getDeviceGuardImpl(device.type())->getDevice();
  }
  const Shape shape = call.args[0].toIntVector();
  for (const std::int64_t size : shape) {
    TORCH_CHECK(size >= 0, "Trying to create tensor with negative dimension ", size, ": ",
                c10::IntArrayRef(shape));
  }
  if (is_strided) {
    const Shape strides = call.args[1].toIntVector();
    TORCH_CHECK(std::ranges::none_of(strides, [](std::int64_t stride) { return stride < 0; }),
                "strides must not be negative");
    return Stack{make_dataless(plain_meta(shape, strides, dtype, device))};
  }
  const auto format = call.named("memory_format")->toOptional<c10::MemoryFormat>();
  return Stack{make_dataless(shape, dtype, device, format.value_or(c10::MemoryFormat::Contiguous))};
}

}  // namespace torchtrace
