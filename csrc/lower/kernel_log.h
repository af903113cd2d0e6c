// Runs the operators that pass functionalization on real tensors, and writes them down as a function of the
// IR.
//
// A probe's Recorder gives up on what it can't describe, and the call stays as it is. This has no such way
// out, so it takes sparse tensors and tensors from outside too.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "infer/probe.h"
#include "ir/function.h"

namespace torchtrace {

// A function without stores but for those that end it, and what FX wants to know besides.
struct FunctionalGraph {
  struct CallNotes {
    Stack returned;  // with undefined tensors in place of the instruction's results
    bool is_backward = false;
  };
  struct Constant {
    ir::ValueId id;
    at::Tensor tensor;
  };

  ir::Function function;
  std::vector<std::int64_t> offsets;  // of each value in its storage
  std::unordered_map<std::shared_ptr<const ir::Call>, CallNotes> notes;
  std::vector<Constant> constants;  // the inputs that operators used without being given them
};

class KernelLog final : public KernelHandler {
 public:
  struct Failure {
    std::string reason;
    int node;
  };

  // With `drops_detach`, the function is not to be differentiated.
  explicit KernelLog(bool drops_detach) : drops_detach_(drops_detach) {}

  void handle(OperatorCall call, Stack& stack) override;

  // An undefined tensor stands for an input that is no tensor.
  ir::ValueId add_input(const at::Tensor& tensor);
  ir::ValueId value_of(const at::Tensor& tensor);
  // A new value that lies where `like` does.
  ir::ValueId add_like(ir::ValueId like, ir::ValueId base);

  // What follows comes from this node of the torch-level graph.
  void enter_node(int node);
  // What follows comes from the nodes that made autograd's steps.
  void enter_backward();

  FunctionalGraph& graph() { return graph_; }
  // Kept here since Python code between the operator and us may swallow the exception.
  const std::optional<Failure>& failure() const { return failure_; }

 private:
  // The weak pointers keep the addresses taken, and let memory go as early as in eager.
  struct KnownTensor {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    ir::ValueId id;
  };
  struct KnownStorage {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    ir::ValueId id;
  };

  Stack run(OperatorCall call);
  Stack run_batch_norm(OperatorCall call);
  Stack record(const OperatorCall& call);
  void require_pure(const OperatorCall& call);
  ir::Parameter parameter_for(const c10::IValue& value, ir::ValueIds& operands);
  ir::ValueId define(const at::Tensor& tensor, ir::ValueId base);
  void bind(const at::Tensor& tensor, ir::ValueId id);
  [[noreturn]] void fail(const std::string& reason);

  FunctionalGraph graph_;
  std::unordered_map<const c10::TensorImpl*, KnownTensor> tensors_;
  std::unordered_map<const c10::StorageImpl*, KnownStorage> computed_;
  std::vector<std::uint64_t> first_steps_;  // by node: autograd's next sequence number when it began
  std::optional<Failure> failure_;
  int node_ = -1;
  bool is_backward_ = false;
  bool drops_detach_;
};

}  // namespace torchtrace
