// From a torch-level graph to a functional one in the ATen IR, by running it under PyTorch's
// functionalization. Free of LibTorch's headers.
#pragma once

#include <span>

#include "graph/graph.h"

namespace torchtrace {

struct FunctionalizeRequest {
  PyObject* owner;                      // the module that GetAttr and CallModule nodes refer to
  std::span<PyObject* const> operands;  // one for each Input; the tensors are among `inputs`
  std::span<PyObject* const>
      inputs;        // of the function. It reads a tensor that is here twice from the later place
  bool is_joint;     // whether one run of autograd's engine follows
  PyObject* detach;  // (result, operands) -> the result, with its new tensors detached
  PyObject* refuse;  // (reason, node) raises
};

// Runs the kernels once, and writes to none of the inputs. The answer is a tuple of
// - the layouts and the instructions, as in listing.h. The first values are the inputs;
// - the outputs, each a value's id and None, or -1 and a constant. In a joint graph each input's gradient
// follows;
// - the tangents, each a value's id, an example and the place of its output;
// - the constants, each a value's id and a tensor;
// - the places of the inputs that a final store updates.
Ref functionalize(const Graph& graph, const FunctionalizeRequest& request);

}  // namespace torchtrace
