// The IR as text, a statement a line:
//
//   symbols s0 = 8
//   %0: float32[s0, 4] = input
//   %1: float32[4] at 4 = view aten::select.int %0, 0, 1
//   %2: float32[s0, 4] = aten::mul.Tensor %0, 2.0
//   store aten::add_.Tensor %2, %1, 1
//   return %2
//
// Strides are left out where they are contiguous, and the device where it is the CPU. `effect` marks an
// instruction that has one. Only Python and Exit instructions show their nodes.
#pragma once

#include <string>
#include <string_view>

#include "ir/function.h"
#include "text/scanner.h"

namespace torchtrace::ir {

// Values are numbered afresh, in the order of their definitions.
std::string to_string(const Function& function);
// With a blank for each operand, as in "aten::mul.Tensor _, 2.0".
std::string to_string(const Call& call);

// The inverse of to_string, but for constants that have no text, such as generators and literal tensors.
// Semicolons may stand for line breaks. Calls with the same text share their Call, as memoised ones do.
Function parse(std::string_view text);

// What each kind of instruction starts with.
inline constexpr std::string_view kKeywords[] = {"",      "view",   "store",  "record", "size",
                                                 "eager", "python", "retype", "exit"};

// The flags of a tensor, each with the value for which it is written.
struct Flag {
  std::string_view name;
  bool TensorMeta::* member;
  bool value;
};
inline constexpr Flag kFlags[] = {{"requires_grad", &TensorMeta::requires_grad, true},
                                  {"non_leaf", &TensorMeta::is_leaf, false},
                                  {"inference", &TensorMeta::is_inference, true},
                                  {"conj", &TensorMeta::is_conj, true},
                                  {"neg", &TensorMeta::is_neg, true}};

}  // namespace torchtrace::ir
