// Tensors that have a real device and real metadata, and throw when anything asks for their data.
#pragma once

#include <stdexcept>
#include <string_view>

#include "infer/inference.h"
#include "torch/aten.h"

namespace torchtrace {

// Part of the message of the error that they throw.
inline constexpr std::string_view kDataNeeded = "it reads a tensor's values";

// Thrown through LibTorch when an operation can't be carried out without data.
struct Refused : std::runtime_error {
  Refused(Refusal::Kind kind, const std::string& message) : std::runtime_error(message), kind(kind) {}
  Refusal::Kind kind;
};

at::Tensor make_dataless(const TensorMeta& meta);
// A new tensor that is dense in the given format.
at::Tensor make_dataless(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device,
                         c10::MemoryFormat format);

// Also true on the meta device.
bool is_dataless(const at::Tensor& tensor);

// Meta functions fetch data pointers that they never follow. The dataless tensors that this thread makes
// while one of these lives give them a null pointer, so no kernel may be allowed to see such a tensor.
class NullPointers {
 public:
  NullPointers();
  ~NullPointers();
  NullPointers(const NullPointers&) = delete;
  NullPointers& operator=(const NullPointers&) = delete;

  static bool are_given();

 private:
  bool were_given_;
};

// Makes such a tensor throw like any other.
void forbid_data_access(const at::Tensor& tensor);

}  // namespace torchtrace
