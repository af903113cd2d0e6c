// What is known of a tensor without its data. Free of LibTorch's headers.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "sizes/size.h"

namespace torchtrace {

struct TensorMeta {
  // Where there are symbols, these are their hints.
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;
  std::int8_t dtype = 0;        // a c10::ScalarType
  std::int8_t device_type = 0;  // a c10::DeviceType
  std::int8_t device_index = -1;
  bool requires_grad = false;
  bool is_leaf = true;
  bool is_inference = false;
  bool is_conj = false;
  bool is_neg = false;
  std::vector<const Polynomial*> forms{};  // of the sizes and then the strides; empty if all are constants

  int rank() const { return static_cast<int>(sizes.size()); }
  bool has_symbols() const { return !forms.empty(); }
  Size size(std::size_t dim) const { return {sizes[dim], has_symbols() ? forms[dim] : nullptr}; }
  Size stride(std::size_t dim) const {
    return {strides[dim], has_symbols() ? forms[sizes.size() + dim] : nullptr};
  }
  Sizes all_sizes() const;
  Sizes all_strides() const;
  void set_layout(std::span<const Size> new_sizes, std::span<const Size> new_strides);

  bool operator==(const TensorMeta&) const = default;
};

// As in "float32[2, 3] strides (3, 1) cpu requires_grad".
std::string to_string(const TensorMeta& meta, std::string (*spell)(const Size&) = to_string);

// PyTorch's own spellings: "float32"; "cpu" or "cuda:1".
std::string dtype_name(const TensorMeta& meta);
std::string device_name(const TensorMeta& meta);
// Their inverses. False, with `meta` unchanged, for a name that is not known.
bool set_dtype(TensorMeta& meta, std::string_view name);
bool set_device(TensorMeta& meta, std::string_view name);

}  // namespace torchtrace
