// The operator table gives the sizes of the results. Dtypes and layouts, which vary with the device and with
// PyTorch's version, come from running the real kernel on miniatures.
#include "infer/shape_rules.h"

#include <ATen/ExpandUtils.h>
#include <ATen/native/ConvUtils.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <string_view>

#include "infer/composite_rules.h"
#include "infer/dataless.h"
#include "infer/trial.h"
#include "ops/size_rules.h"
#include "torch/tensors.h"

namespace torchtrace {
namespace {

using Form = OperatorFacts::Form;
using Results = std::optional<Stack>;
using Shapes = std::vector<Shape>;

Shape shrunk(Shape shape) {
  for (std::int64_t& size : shape) size = std::min<std::int64_t>(size, 2);
  return shape;
}

OperatorCall with_argument(OperatorCall call, int index, c10::IValue value) {
  call.args[index] = std::move(value);
  return call;
}

Shapes shapes_by_rule(const OperatorCall& call) {
  Shapes shapes;
  for (const Sizes& sizes : call.facts->sizes(call)) shapes.push_back(hints_of(sizes));
  return shapes;
}

Results unchanged(const OperatorCall& call, const Shapes& shapes) { return run_on_miniatures(call, shapes); }

Results copy(const OperatorCall& call, const Shapes& shapes) {
  const at::Tensor& target = call.tensor(0);
  for (std::size_t dim = 0; dim < shapes[0].size(); ++dim) {
    if (shapes[0][dim] > 1 && target.strides()[dim] == 0) return std::nullopt;
  }
  if (call.tensor(1).is_meta() && !target.is_meta()) return std::nullopt;
  return Stack{target};
}

Results grouped_mm(const OperatorCall& call, const Shapes& shapes) {
  const at::Tensor& left = call.tensor(0);
  if (left.scalar_type() != call.tensor(1).scalar_type()) return std::nullopt;
  return Stack{make_dataless(shapes[0], left.scalar_type(), left.device(), c10::MemoryFormat::Contiguous)};
}

// The number of rows in the table, which can be huge, decides nothing about the results.
Results embedding_bag(const OperatorCall& call, const Shapes& /*none*/) {
  const at::Tensor& table = call.tensor(0);
  if (table.dim() != 2 || table.size(0) <= 2) return std::nullopt;
  return run_on_scratch(with_argument(call, 0, table.slice(0, 0, 2)));
}

// (repeats, output_size) -> indices
Results repeat_interleave(const OperatorCall& call, const Shapes& shapes) {
  const at::Tensor& repeats = call.tensor(0);
  const bool is_index = repeats.scalar_type() == c10::kLong || repeats.scalar_type() == c10::kInt;
  if (!is_index || repeats.dim() != 1 || repeats.numel() == 0 || shapes[0][0] < 0) return std::nullopt;
  return Stack{
      make_dataless(shapes[0], repeats.scalar_type(), repeats.device(), c10::MemoryFormat::Contiguous)};
}

// For an operator that has a list of sizes at that position.
template <int kPosition = 1>
Results with_sizes_shrunk(const OperatorCall& call, const Shapes& shapes) {
  return run_on_miniatures(with_argument(call, kPosition, shrunk(call.args[kPosition].toIntVector())),
                           shapes);
}

Results table_gradient(const OperatorCall& call, const Shapes& shapes) {
  const at::Tensor& gradient = call.tensor(0);
  return Stack{
      make_dataless(shapes[0], gradient.scalar_type(), gradient.device(), c10::MemoryFormat::Contiguous)};
}

// (gradient, input, weight, ...). With channels last the layouts depend on the back end, which a trial shows.
Results convolution_gradients(const OperatorCall& call, const Shapes& shapes) {
  const at::Tensor& input = call.tensor(1);
  const auto is_planar = [](const at::Tensor& tensor) {
    return tensor.is_contiguous() && tensor.suggest_memory_format() == c10::MemoryFormat::Contiguous;
  };
  if (!is_planar(input) || !is_planar(call.tensor(2)) || input.numel() == 0) return std::nullopt;
  Stack results;
  auto shape = shapes.begin();
  for (const bool is_wanted : call.named("output_mask")->toBoolList()) {
    results.emplace_back(is_wanted ? make_dataless(*shape++, input.scalar_type(), input.device(),
                                                   c10::MemoryFormat::Contiguous)
                                   : at::Tensor());
  }
  return results;
}

Results saving_attention(const OperatorCall& call, const Shapes& shapes) {
  return Stack{attention_result(call),
               make_dataless(shapes[1], c10::kByte, call.device(), c10::MemoryFormat::Contiguous)};
}

// (gradient, query, key, value, attn_mask, ...)
Results saved_attention_gradients(const OperatorCall& call, const Shapes& /*shapes*/) {
  Stack results(4, at::Tensor());
  for (int i = 0; i < 4; ++i) {
    if (!call.named("output_mask")->toBoolList()[i]) continue;
    const at::Tensor& operand = call.tensor(i + 1);
    results[i] =
        make_dataless(plain_meta(operand.sizes(), at::infer_dense_strides(operand.sizes(), operand.strides()),
                                 operand.scalar_type(), operand.device()));
  }
  return results;
}

// All of a model's gradients together are too large to try.
Results norms(const OperatorCall& call, const Shapes& /*shapes*/) {
  const Stack small = map_tensors({call.args[0]}, [](const at::Tensor& each) {
    return make_dataless({std::min<std::int64_t>(each.numel(), 1)}, each.scalar_type(), each.device(),
                         c10::MemoryFormat::Contiguous);
  });
  return run_on_scratch(with_argument(call, 0, small[0]));
}

// (input, weight, bias, batch, channels, area, groups, eps)
Results group_norm(const OperatorCall& call, const Shapes& shapes) {
  const Shape small = shrunk(shapes[0]);
  OperatorCall miniature = call;
  miniature.args[3] = small[0];
  miniature.args[4] = small[1];
  miniature.args[5] = c10::multiply_integers(small.begin() + 2, small.end());
  miniature.args[6] = std::min<std::int64_t>(call.args[6].toInt(), 2);
  return run_on_miniatures(miniature, shapes);
}

Results pad(const OperatorCall& call, const Shapes& shapes) {
  return run_on_miniatures(with_argument(call, 1, Shape(call.args[1].toListRef().size(), 0)), shapes);
}

Results pixel_shuffle(const OperatorCall& call, const Shapes& shapes) {
  return run_on_miniatures(with_argument(call, 1, 1), shapes);
}

// The layout depends on the back end, and that on the real sizes, so miniatures would mislead.
Results convolution(const OperatorCall& call, const Shapes& shapes) {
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
  // With such a window the back end depends on the number of threads, and only one of the two keeps this
  // layout.
  const auto is_channels_last = [](const at::Tensor& tensor) {
    return tensor.suggest_memory_format() == c10::MemoryFormat::ChannelsLast3d;
  };
  if (input.is_cpu() && weight.size(-1) == 1 && weight.size(-2) == 1 &&
      (is_channels_last(input) || is_channels_last(weight)))
    throw Refused(Refusal::Kind::Unsupported, "its layout depends on the number of threads");
  // This also checks the arguments.
  const at::native::ConvBackend backend = at::native::select_conv_backend(
      input, weight, bias, c10::fromIntArrayRefSlow(stride), c10::fromIntArrayRefSlow(padding),
      c10::fromIntArrayRefSlow(dilation), transposed, c10::fromIntArrayRefSlow(extra), groups, std::nullopt);

  Shape shape = shapes[0];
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

Results eye(const OperatorCall& call, const Shapes& shapes) {
  OperatorCall miniature = call;
  for (std::size_t i = 0; i + 1 < call.args.size(); ++i) {
    miniature.args[i] = std::min<std::int64_t>(call.args[i].toInt(), 2);
  }
  return fill_out(call, miniature, shapes[0]);
}

// (start, end, step, out)
Results arange(const OperatorCall& call, const Shapes& shapes) {
  if (call.args.size() != 4 || shapes[0][0] < 2) return std::nullopt;
  return fill_out(call, with_argument(call, 1, call.args[0].toInt() + 2 * call.args[2].toInt()), shapes[0]);
}

// For the operators whose arguments must shrink with their operands, or that need no kernel at all.
struct ShapeRule {
  std::string_view name;
  Results (*apply)(const OperatorCall&, const Shapes&);
  Form form = Form::Functional;
};

constexpr ShapeRule kShapeRules[] = {
    {"_adaptive_avg_pool2d", with_sizes_shrunk},
    {"_adaptive_avg_pool3d", with_sizes_shrunk},
    {"_embedding_bag", embedding_bag},
    {"_embedding_bag_forward_only", embedding_bag},
    {"_foreach_norm", norms},
    {"_fused_rms_norm", with_sizes_shrunk},
    {"_grouped_mm", grouped_mm},
    {"arange", arange, Form::Out},
    {"convolution", convolution},
    {"convolution_backward", convolution_gradients},
    {"copy", copy, Form::InPlace},
    {"embedding_dense_backward", table_gradient},
    {"eye", eye, Form::Out},
    {"native_group_norm", group_norm},
    {"native_layer_norm", with_sizes_shrunk},
    {"native_layer_norm_backward", with_sizes_shrunk<2>},
    {"pixel_shuffle", pixel_shuffle},
    {"pixel_unshuffle", pixel_shuffle},
    {"reflection_pad1d", pad},
    {"reflection_pad2d", pad},
    {"reflection_pad3d", pad},
    {"repeat_interleave", repeat_interleave},
    {"replication_pad1d", pad},
    {"replication_pad2d", pad},
    {"replication_pad3d", pad},
    {"saved_attention_backward", saved_attention_gradients},
    {"saving_attention", saving_attention},
};

Results apply(const OperatorCall& call, Results (*rule)(const OperatorCall&, const Shapes&)) {
  if (call.facts->sizes == nullptr) return rule(call, {});
  const Shapes shapes = shapes_by_rule(call);
  return shapes.empty() ? std::nullopt : rule(call, shapes);
}

}  // namespace

std::optional<Stack> apply_shape_rule(const OperatorCall& call) {
  const OperatorFacts& facts = *call.facts;
  if (facts.has(OperatorFacts::kOnMiniatures) && facts.form == Form::Functional)
    return apply(call, unchanged);
  for (const ShapeRule& rule : kShapeRules) {
    if (rule.name == facts.name && rule.form == facts.form) return apply(call, rule.apply);
  }
  return std::nullopt;
}

std::optional<Stack> apply_elementwise_rule(const OperatorCall& call) {
  return call.facts->has(OperatorFacts::kElementwise) ? apply(call, unchanged) : std::nullopt;
}

std::optional<Stack> apply_size_rule(const OperatorCall& call) {
  // Miniatures alone would contradict the other arguments of an operator that has a shape rule.
  const bool applies = call.facts->sizes != nullptr && call.facts->form == Form::Functional &&
                       std::ranges::count(kShapeRules, call.facts->name, &ShapeRule::name) == 0;
  return applies ? apply(call, unchanged) : std::nullopt;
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
    watch_current_device();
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
