// What a torch-level call would return and do, found without running it on anybody's data.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "sizes/conditions.h"

namespace torchtrace {

// A call's operands are its uses of nodes, numbered in the order of for_each_use.
struct Operand {
  const TensorMeta* tensor = nullptr;  // as it is at the call; null for a number
  PyObject* number = nullptr;          // an example of a graph input that is a Python int, float or bool
  std::optional<Size> size{};          // of an int, if it is known in symbols

  bool is_free_number() const { return tensor == nullptr && !size; }
};

struct Outcome {
  enum class Kind : std::uint8_t { Tensor, Constant, Size, Sequence };
  Kind kind = Kind::Constant;
  TensorMeta meta{};
  int same_as = -1;  // the operand that this tensor is, as from x.add_(1) or x.contiguous()
  int view_of = -1;  // the operand whose memory it shares
  Ref object{};      // the constant, or the sequence's type (tuple, list, torch.return_types.max)
  std::vector<Outcome> items{};
  Size size{};  // an int that has symbols
};

struct Refusal {
  enum class Kind : std::uint8_t { ReadsData, DataDependentShape, Raises, Unsupported };
  Kind kind = Kind::Unsupported;
  std::string message;
};

struct Lowering;

struct Inference {
  std::optional<Refusal> refusal;  // if set, nothing else is
  Outcome outcome;
  Effects effects;
  std::vector<int> written;  // the operands whose data it changes
  // Operands whose own metadata it changes (unsqueeze_, or add_ of something that requires grad).
  std::vector<std::pair<int, TensorMeta>> changed;
  bool warns = false;
  bool runs_foreign_code =
      false;                  // a custom operator or a function of the program's, with effects of its own
  bool runs_kernels = false;  // false for a question about metadata, such as x.size(0)
  // Whether all of the above holds for any other values of the free numbers, of the same types. An int must
  // fit in 64 bits.
  bool holds_for_any_number = false;
  bool is_arithmetic = false;         // no number decides its results' sizes, but as a size that it is given
  std::vector<Condition> conditions;  // on the operands' symbols, under which all of it holds
  std::shared_ptr<const Lowering> lowering;  // its ATen operations, for the executor; null if it needs Python
};

// For a CallFunction or CallMethod node, under the current modes. Memoised; uses of one node are one tensor.
// It draws no random numbers and imports nothing. Attribute reads such as x.T come as getattr(x, "T").
std::shared_ptr<const Inference> infer(const Node& call, std::span<const Operand> operands);

// The same, but null for a call that involves code other than PyTorch's, which inferring would have to run.
std::shared_ptr<const Inference> infer_if_pytorch(const Node& call, std::span<const Operand> operands);

struct ExampleData {
  int fill = 1;                  // of each tensor that is not given
  std::span<const Ref> given{};  // empty, or for each operand a real tensor or null
};

// For a call that infer refuses because it needs data: what it does with some. Of the outcome's sizes and
// strides, only their number holds for other data.
std::shared_ptr<const Inference> infer_from_example(const Node& call, std::span<const Operand> operands,
                                                    const ExampleData& data);

// Forgets what infer has memoised.
void clear_inferences();

}  // namespace torchtrace
