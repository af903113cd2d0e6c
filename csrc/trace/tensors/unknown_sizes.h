// Tensors whose sizes depend on data. Their metadata is an example, of which the dtype and rank are certain.
// A dimension is *steady* if it stays the same in other examples, as the width of x[mask] does. Nothing rests
// on that unchecked.
#pragma once

#include "infer/inference.h"
#include "trace/trace.h"

namespace torchtrace {

// A bit for each dimension that is not steady. A number has only the first.
using Unsteady = std::uint64_t;

struct Steadiness {
  std::vector<Unsteady> results;  // for each tensor of the outcome, left to right
  bool keeps_structure = true;    // the other examples have as many results, of the same ranks
  bool is_random = false;         // in any of them
};

// How an inference came about.
enum class Evidence : std::uint8_t {
  Metadata,
  DataThatIsRead,        // which may decide sizes, as that of a tensor in a slice does
  DataThatDecidesSizes,  // as a mask's does
};

// Tries the call on other examples. `literals` has the tensors whose values are known, and else nulls.
Steadiness find_steadiness(const Node& call, std::span<const Operand> operands,
                           std::span<const Unsteady> unsteady, const Outcome& outcome, Evidence evidence,
                           std::span<const Ref> literals);

// The answer to one of SIZE_QUESTIONS about such a tensor, in late numbers. Null if there can be none.
Value* ask_for_size(Trace& trace, Tensor* tensor, PyObject* question, const Args& args);

// Checks that the node's result has as many tensors, or dimensions, as the outcome.
bool expect_structure(Trace& trace, NodeId node, const Outcome& outcome);

}  // namespace torchtrace
