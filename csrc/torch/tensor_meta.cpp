#include "torch/tensor_meta.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <span>

namespace torchtrace {
namespace {

// Indexed by c10::ScalarType and c10::DeviceType, whose values are part of PyTorch's stable ABI.
// clang-format off
constexpr std::string_view kDtypes[] = {
    "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64",
    "complex32", "complex64", "complex128", "bool", "qint8", "quint8", "qint32", "bfloat16",
    "quint4x2", "quint2x4", "bits1x8", "bits2x4", "bits4x2", "bits8", "bits16",
    "float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz", "uint16", "uint32", "uint64",
    "uint1", "uint2", "uint3", "uint4", "uint5", "uint6", "uint7",
    "int1", "int2", "int3", "int4", "int5", "int6", "int7",
    "float8_e8m0fnu", "float4_e2m1fn_x2"};
constexpr std::string_view kDevices[] = {
    "cpu", "cuda", "mkldnn", "opengl", "opencl", "ideep", "hip", "fpga", "maia", "xla", "vulkan",
    "metal", "xpu", "mps", "meta", "hpu", "ve", "lazy", "ipu", "mtia", "privateuseone"};
// clang-format on

std::string name_at(std::span<const std::string_view> names, std::int8_t index, const char* kind) {
  if (index < 0 || index >= std::ssize(names)) return kind + std::to_string(index);
  return std::string(names[static_cast<std::uint8_t>(index)]);
}

std::optional<std::int8_t> index_of(std::span<const std::string_view> names, std::string_view name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) return std::nullopt;
  return static_cast<std::int8_t>(found - names.begin());
}

std::string joined(const Sizes& sizes, std::string (*spell)(const Size&)) {
  std::string text;
  for (const Size& size : sizes) text += (text.empty() ? "" : ", ") + spell(size);
  return text;
}

}  // namespace

Sizes TensorMeta::all_sizes() const {
  Sizes all(sizes.size());
  for (int dim = 0; dim < rank(); ++dim) all[dim] = size(dim);
  return all;
}

Sizes TensorMeta::all_strides() const {
  Sizes all(sizes.size());
  for (int dim = 0; dim < rank(); ++dim) all[dim] = stride(dim);
  return all;
}

void TensorMeta::set_layout(std::span<const Size> new_sizes, std::span<const Size> new_strides) {
  sizes = hints_of(new_sizes);
  strides = hints_of(new_strides);
  forms.clear();
  if (std::ranges::all_of(new_sizes, &Size::is_constant) &&
      std::ranges::all_of(new_strides, &Size::is_constant))
    return;
  std::ranges::transform(new_sizes, std::back_inserter(forms), &Size::form);
  std::ranges::transform(new_strides, std::back_inserter(forms), &Size::form);
}

std::string dtype_name(const TensorMeta& meta) { return name_at(kDtypes, meta.dtype, "dtype"); }

std::string device_name(const TensorMeta& meta) {
  const std::string type = name_at(kDevices, meta.device_type, "device");
  return meta.device_index < 0 ? type : type + ":" + std::to_string(meta.device_index);
}

bool set_dtype(TensorMeta& meta, std::string_view name) {
  const auto dtype = index_of(kDtypes, name);
  if (dtype) meta.dtype = *dtype;
  return dtype.has_value();
}

bool set_device(TensorMeta& meta, std::string_view name) {
  const std::size_t colon = name.find(':');
  const auto type = index_of(kDevices, name.substr(0, colon));
  if (!type) return false;
  std::int8_t index = -1;
  if (colon != std::string_view::npos) {
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + colon + 1, end, index);
    if (parsed.ec != std::errc() || parsed.ptr != end || index < 0) return false;
  }
  meta.device_type = *type;
  meta.device_index = index;
  return true;
}

std::string to_string(const TensorMeta& meta, std::string (*spell)(const Size&)) {
  std::string text = dtype_name(meta) + "[" + joined(meta.all_sizes(), spell) + "] strides (" +
                     joined(meta.all_strides(), spell) + (meta.strides.size() == 1 ? ",) " : ") ") +
                     device_name(meta);
  if (meta.requires_grad) text += " requires_grad";
  if (!meta.is_leaf) text += " non_leaf";
  if (meta.is_inference) text += " inference";
  if (meta.is_conj) text += " conj";
  if (meta.is_neg) text += " neg";
  return text;
}

}  // namespace torchtrace
