#include "runtime/redo.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>

#include "infer/dataless.h"
#include "infer/probe.h"
#include "infer/probe_keys.h"

namespace torchtrace {
namespace {

namespace autograd = torch::autograd;

class Reenactment final : public KernelHandler {
 public:
  Reenactment(const ir::Segment& segment, std::span<const c10::IValue> saved, SymbolValues symbols)
      : segment_(segment), saved_(saved), symbols_(symbols), values_(segment.forward.values.size()) {
    for (const ir::Instruction& instruction : segment.forward.instructions) {
      if (instruction.kind == ir::Instruction::Kind::Store)
        written_.push_back(segment.memory[instruction.operands[0]].saved);
    }
  }

  void run(const autograd::Node& node) {
    const c10::impl::ForceDispatchKeyGuard no_modes(c10::default_included_set, c10::default_excluded_set);
    const c10::AutoGradMode records(true);
    const auto restore_hooks =
        c10::make_scope_exit([were_off = at::SavedTensorDefaultHooks::set_tracing(true)] {
          at::SavedTensorDefaultHooks::set_tracing(were_off);
        });
    for (const ir::ValueId id : segment_.forward.inputs) values_[id] = make(id);
    for (std::size_t i = 0; i < segment_.edges.size(); ++i) {
      // The engine is to stop there. At the edge itself, it would go on if that led to another of the edges.
      const at::Tensor& input = tensor(segment_.edges[i].input);
      autograd::impl::set_gradient_edge(input, passages.emplace_back(passage_to(node.next_edge(i), input)));
    }
    const Scope handling(*this);
    for (const ir::Instruction& instruction : segment_.forward.instructions) call(instruction);
  }

  const at::Tensor& tensor(ir::ValueId id) const { return values_[id].toTensor(); }

  autograd::edge_list passages;

 private:
  c10::IValue make(ir::ValueId id) const {
    const ir::Value& value = segment_.forward.values[id];
    const auto& [index, offset] = segment_.memory[id];
    if (value.is_number) return index >= 0 ? saved_[index] : ir::example_number(value);
    const TensorMeta meta = bound_meta(*value.meta, symbols_);
    if (index < 0) return make_dataless(meta);
    const at::Tensor& whole = saved_[index].toTensor();
    at::Tensor part = make_tensor(meta, whole.storage(), whole.storage_offset() + offset.at(symbols_));
    // A store that is only acted out must not count as one.
    if (std::ranges::count(written_, index) == 0)
      autograd::impl::set_version_counter(part, autograd::impl::version_counter(whole));
    return part;
  }

  void call(const ir::Instruction& instruction) {
    current_ = &instruction;
    Stack stack;
    const ir::ValueId* next = instruction.operands.data();
    push_arguments(*instruction.call, [&] { return values_[*next++]; }, symbols_, stack);
    instruction.call->op.callBoxed(stack);
    const ir::ValueId* result = instruction.results.data();
    ir::pop_results(stack, [&](c10::IValue made) {
      if (const ir::ValueId id = *result++; id >= 0) values_[id] = std::move(made);
    });
  }

  void handle(OperatorCall call, Stack& stack) override {
    if (call.op != current_->call->op) {  // autograd's own, to save a tensor
      const c10::impl::ExcludeDispatchKeyGuard for_real(kProbeKeys);
      const bool has_data = call.facts->form == OperatorFacts::Form::View || !is_dataless(call.tensor(0));
      if (has_data) call.op.callBoxed(call.args);
      return stack.push_back(has_data ? call.args[0] : make_dataless(plain_meta(call.tensor(0))));
    }
    if (current_->kind == ir::Instruction::Kind::Store) return stack.push_back(call.args[0]);
    std::vector<at::Tensor> results;
    for (const ir::ValueId id : current_->results)
      results.push_back(id >= 0 ? make(id).toTensor() : at::Tensor());
    if (call.op.schema().returns()[0].type()->kind() == c10::TypeKind::ListType)
      return stack.push_back(results);
    stack.insert(stack.end(), results.begin(), results.end());
  }

  const ir::Segment& segment_;
  std::span<const c10::IValue> saved_;
  SymbolValues symbols_;
  std::vector<c10::IValue> values_;
  std::vector<int> written_;  // among the saved
  const ir::Instruction* current_ = nullptr;
};

}  // namespace

std::vector<at::Tensor> redo_backward(const ir::Segment& segment, const autograd::Node& node,
                                      std::span<const c10::IValue> saved, SymbolValues symbols,
                                      const std::vector<at::Tensor>& tangents,
                                      const std::vector<bool>& wanted) {
  Reenactment reenactment(segment, saved, symbols);
  reenactment.run(node);
  autograd::edge_list roots;
  std::vector<at::Tensor> given;
  for (std::size_t slot = 0; slot < tangents.size(); ++slot) {
    if (!tangents[slot].defined()) continue;
    roots.push_back(autograd::impl::gradient_edge(reenactment.tensor(segment.slots[slot].result)));
    given.push_back(tangents[slot]);
  }
  autograd::edge_list ends;
  for (std::size_t edge = 0; edge < wanted.size(); ++edge) {
    if (wanted[edge]) ends.push_back(reenactment.passages[edge]);
  }
  const std::vector<at::Tensor> found = autograd::Engine::get_default_engine().execute(
      roots, given, /*keep_graph=*/true, c10::GradMode::is_enabled(), /*accumulate_grad=*/false, ends);
  std::vector<at::Tensor> gradients;
  gradients.reserve(wanted.size());
  auto next = found.begin();
  for (const bool is_wanted : wanted) gradients.push_back(is_wanted ? *next++ : at::Tensor());
  return gradients;
}

TensorMeta bound_meta(const TensorMeta& meta, SymbolValues symbols) {
  TensorMeta bound = {meta.sizes, meta.strides, meta.dtype, meta.device_type, meta.device_index};
  for (int dim = 0; dim < meta.rank(); ++dim) {
    bound.sizes[dim] = meta.size(dim).at(symbols);
    bound.strides[dim] = meta.stride(dim).at(symbols);
  }
  return bound;
}

}  // namespace torchtrace
