// The kernels that autograd's engine calls for one operation, found by running it on tensors without data.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ir/function.h"
#include "sizes/conditions.h"

namespace torchtrace {

// A *slot* is one of an instruction's results, or the target of a store.
struct Derivative {
  // It takes the instruction's operands, its results, and a tangent for each slot.
  ir::Function function;
  std::vector<Condition> conditions;
  std::vector<ir::ValueId> gradients{};  // for each operand, a position among the outputs, or -1
  std::vector<bool> has_history{};       // for each slot
  std::vector<bool> uses{};              // for each input
  bool saves = false;                    // so that its node serves one backward pass
  std::string name{};                    // of that node
};

struct DerivativeRequest {
  std::vector<bool> wanted;  // for each operand
  // For each slot; null where it gets no gradient. If there are none, each is laid out like its slot.
  std::vector<const TensorMeta*> tangents{};
  bool creates_graph = false;
};

ir::ValueIds slots_of(const ir::Instruction& instruction);

// Memoised. Null unless the recording is all that the engine would do, for any sizes.
std::shared_ptr<const Derivative> derive(const ir::Function& function, const ir::Instruction& instruction,
                                         const DerivativeRequest& request);

// What the engine does with gradients between the operations. Each takes two tensors.
enum class Chore : std::uint8_t {
  Sum,
  AddTo,   // the first
  Copy,    // the first, laid out like the second
  Zeros,   // laid out like the second
  Detach,  // the first
};
std::shared_ptr<const Derivative> record_chore(Chore chore, const TensorMeta& first,
                                               const TensorMeta& second);

void clear_derivatives();

}  // namespace torchtrace
