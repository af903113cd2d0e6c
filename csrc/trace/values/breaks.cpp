#include "trace/values/breaks.h"

#include <algorithm>

namespace torchtrace {
namespace {

struct Wording {
  Reason reason;
  const char* summary;
  const char* hint;
};

constexpr Wording kWordings[] = {
    {Reason::Requested, "graph_break() was called", "Remove the call to keep one graph."},
    {Reason::Disabled, "call to a disabled function",
     "Remove disable(), or move the call out of the optimized code."},
    {Reason::KeptOut, "PyTorch keeps this call out of graphs", "Move it out of the optimized code."},
    {Reason::OwnOptions, "call to a function that is optimized with options of its own",
     "Give the caller the same backend, passes, nopython and verify, or optimize only one of the two."},
    {Reason::Backward, "a backward pass that a graph can't hold",
     "Compute the loss from leaves without hooks, in the same graph, or leave the pass to autograd."},
    {Reason::BranchOnTensor, "branch on a tensor",
     "Choose with torch.where or torch.cond, or branch on a Python value."},
    {Reason::TensorData, "Python reads a tensor's data",
     "Keep the value as a tensor, or read it after the optimized code."},
    {Reason::RandomNumber, "a random number decides what runs",
     "Choose with torch.where, or draw the number before the optimized code."},
    {Reason::DataDependentShape, "a shape depends on a tensor's data",
     "Use a mask of fixed shape, with torch.where or masked_fill."},
    {Reason::TensorOperation, "tensor operation that a graph can't hold",
     "Move it out of the optimized code, or register it as a custom operator with a fake implementation."},
    {Reason::OperationRaises, "a tensor operation raises",
     "Run the function without optimize to see the error."},
    {Reason::UnknownCall, "call with unknown effects",
     "Move it out of the optimized code, or mark it with allow_in_graph if it only computes tensors."},
    {Reason::FirstUse, "something is set up on its first use", "Run the function once before optimizing it."},
    {Reason::OutsideIterator, "iteration that the trace can't look ahead in",
     "Iterate over a list, tuple or range, or remove the break in the loop's body."},
    {Reason::InspectsFrame, "the program inspects its frames", "Pass the values that it needs as arguments."},
    {Reason::CannotRebuild, "an object made here has to outlive the graph",
     "Use it up before the next break or return, for instance with list()."},
    {Reason::Lifetime, "an object with a finalizer or a weak reference is let go",
     "Keep it until the optimized code returns."},
    {Reason::SharedState, "other threads may use the same container",
     "Take the item before the optimized code, and pass it in."},
    {Reason::SharedCounter, "other threads may update the same number",
     "Update it before the optimized code, and pass it in."},
    {Reason::SharedGradient, "other threads may add to the same gradients",
     "Call zero_grad() or the optimizer's step in the same graph."},
    {Reason::Unsupported, "Python that can't be traced",
     "Rewrite the line, or move it out of the optimized code."},
    {Reason::Watched, "each step is being watched",
     "Call the function outside the debugger, mode or transform."},
    {Reason::Limit, "a limit was reached",
     "Raise the limit in torchtrace.config, or optimize a smaller function."},
};

const Wording& wording_of(Reason reason) { return *std::ranges::find(kWordings, reason, &Wording::reason); }

}  // namespace

const char* summary_of(Reason reason) { return wording_of(reason).summary; }
const char* hint_for(Reason reason) { return wording_of(reason).hint; }

}  // namespace torchtrace
