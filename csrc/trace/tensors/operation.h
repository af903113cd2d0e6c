// One torch call on its way into the graph. Until it is recorded, its arguments refer to operands, not to
// nodes, so that asking about a tensor doesn't make it an input.
#pragma once

#include "graph/first_uses.h"
#include "infer/inference.h"
#include "trace/tensors/unknown_sizes.h"

namespace torchtrace {

class Operation {
 public:
  Operation(Trace& trace, Node::Kind kind, PyObject* target, const Args& args);

  // An argument that no node can have, or null.
  Value* unfit_argument() const { return unfit_argument_; }
  bool has_tensors() const;
  bool has_unknown_sizes() const { return any_tensor(&Tensor::has_unknown_sizes); }
  bool has_symbolic_ints() const;
  bool has_late(const PyTypeObject* type = nullptr) const;
  bool has_substitute() const { return static_cast<bool>(substitute_); }
  // Whether the conditions so far leave some int that varies only one value.
  bool has_fixed_int() const;
  bool reshapes_an_operand(const Inference& inference) const;
  // The name of the attribute that it reads, or else its target.
  PyObject* subject() const;

  // Pins the numbers that vary, but for the ints whose symbols may stay. True if there were any.
  bool pin_numbers(bool may_keep_symbols);

  std::shared_ptr<const Inference> infer() const;
  // For a call that needs data: on that of this call if the trace wants it, and else on made-up data.
  std::shared_ptr<const Inference> infer_from_example();
  Steadiness find_steadiness(const Inference& inference, Evidence evidence);

  // What is only an example of its results' sizes.
  struct Uncertainty {
    Steadiness steadiness;
    bool is_unforeseen = false;
    bool may_return_operand = false;  // or a view of it, whatever the example did
    bool checks_structure = false;
  };
  Value* record(const Inference& inference, std::optional<Uncertainty> uncertainty = std::nullopt);

 private:
  bool any_tensor(const std::function<bool(const Tensor*)>& test) const;
  bool is_reshaped(int operand, const TensorMeta& after) const;
  Tensor* tensor(int operand) const { return static_cast<Tensor*>(values_[operand]); }
  Argument operand(Value* value, Operand description);
  Argument to_argument(Value* value);
  Node linked() const;
  std::vector<Ref> literals() const;
  bool makes_literals(const Inference& inference) const;

  void prepare_for_effects(const Inference& inference);
  void note_write(Tensor* written, bool can_fail);
  void note_written_input(Value* input);
  void commit_other_effect();
  void keep_place_of_warning();
  bool may_overlap(const Inference& inference) const;
  void separate_snapshots_from(const Tensor* base);
  void change(Tensor* changed, const TensorMeta& meta);

  Value* result(const Outcome& outcome, NodeId id);
  Value* sequence_result(const Outcome& outcome, NodeId id);

  Trace& trace_;
  Node node_;
  Ref substitute_;  // what inference calls in place of the target
  Values values_;
  std::vector<Operand> operands_;
  FirstUses<Value*> first_uses_;
  Value* generator_ = nullptr;  // inference is given None for it
  Value* unfit_argument_ = nullptr;

  // While it is recorded.
  std::optional<Uncertainty> uncertainty_;
  std::size_t result_count_ = 0;
  bool is_in_place_ = false;
  bool is_literal_ = false;
};

}  // namespace torchtrace
