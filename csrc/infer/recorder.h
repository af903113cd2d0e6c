// Writes down the operators that pass one dispatch key during a probe, as a function of the IR.
#pragma once

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "ir/function.h"

namespace torchtrace {

class Recorder {
 public:
  // An operand that is a number is an undefined tensor here.
  Recorder(std::span<const at::Tensor> operands, bool is_above_autograd);

  // Another tensor with the memory and layout of one of these then counts as that one. They must outlive it.
  void accept_aliases_of(std::span<const at::Tensor> operands) { aliased_ = operands; }

  void begin(const OperatorCall& call, c10::DispatchKeySet skipped_keys = {}, bool is_cached_cast = false);
  void end(const OperatorCall& call, const Stack& results, bool has_effect = false);
  // Something happened that replaying the operators would not do.
  void give_up() { is_faithful_ = false; }

  // Nothing unless the operators account for the results and for the state that the operands are left in.
  std::optional<ir::Function> finish(std::span<const at::Tensor> operands,
                                     std::span<const at::Tensor> results);

 private:
  // A binding or a kernel can change a tensor without the dispatcher. Comparing with this shows it.
  struct Known {
    // Weak, since autograd copies a new tensor that has a second owner. It still keeps the address taken.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    ir::ValueId id;
    TensorMeta meta;
    Size offset;
  };

  ir::Parameter parameter_for(const c10::IValue& value, const OperatorCall& call, ir::ValueIds& operands);
  std::optional<ir::ValueId> value_of(const at::Tensor& tensor);
  void recognise_alias(const at::Tensor& tensor);
  ir::ValueId define(const at::Tensor& tensor, const OperatorCall& call);
  void remember(const at::Tensor& tensor, ir::ValueId id);

  std::unordered_map<const c10::TensorImpl*, Known> known_;
  std::span<const at::Tensor> aliased_;
  ir::Function function_;
  bool is_above_autograd_;
  bool is_faithful_ = true;
};

// Given the functions for two values of the input that is a number, makes the first read the number from
// that input. False if the value decides more than arguments of elementwise arithmetic.
bool generalize(ir::Function& function, const ir::Function& other, ir::ValueId input,
                const c10::Scalar& value, const c10::Scalar& other_value);

}  // namespace torchtrace
