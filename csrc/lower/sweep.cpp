#include "lower/sweep.h"

#include <algorithm>

#include "lower/inlining.h"
#include "torch/leaves.h"

namespace torchtrace {

void Sweep::send(const Tape::Source& source, ir::ValueId gradient) {
  const auto [entry, is_first] = gradients_.try_emplace(source, gradient);
  if (!is_first) entry->second = run(Chore::Sum, entry->second, target_.meta(gradient), gradient);
}

ir::ValueId Sweep::gradient_at(const Tape::Source& source) const {
  const auto found = gradients_.find(source);
  return found != gradients_.end() ? found->second : -1;
}

ir::ValueIds Sweep::append(const Derivative& derivative, std::span<const ir::ValueId> inputs) {
  tape_.symbols.assume(derivative.conditions);
  const std::size_t count = target_.instructions.size();
  ir::ValueIds outputs = inline_call(target_, derivative.function, inputs, node >= 0 ? node : current_node_);
  for (ir::Instruction& instruction : std::span(target_.instructions).subspan(count)) {
    instruction.has_grad_mode = creates_graph_;
    instruction.differentiated = current_node_;
  }
  return outputs;
}

ir::ValueId Sweep::run(Chore chore, ir::ValueId first, const TensorMeta& second_meta, ir::ValueId second) {
  const auto recorded = record_chore(chore, first >= 0 ? target_.meta(first) : second_meta, second_meta);
  if (!recorded) throw NotDifferentiable();
  return append(*recorded, std::array{first, second})[0];
}

ir::ValueId Sweep::unviewed(ir::ValueId id) const {
  const ir::Position position = position_of(target_, id, &target_ == &tape_.function ? tape_.first() : 0);
  const TensorMeta& view = target_.meta(id);
  const TensorMeta& root = target_.meta(position.root);
  const bool is_all = position.offset == 0 && view.all_sizes() == root.all_sizes() &&
                      view.all_strides() == root.all_strides();
  return is_all && !creates_graph_ ? position.root : id;
}

// To the tangents for which the tape has a derivative.
void Sweep::conform(const Tape::Entry& entry, ir::ValueIds& tangents) {
  const ir::ValueIds slots = slots_of(entry.instruction);
  for (std::size_t slot = 0; slot < slots.size(); ++slot) {
    if (!entry.derivative->has_history[slot]) continue;
    tangents[slot] = run(tangents[slot] >= 0 ? Chore::Copy : Chore::Zeros, tangents[slot],
                         meta_of_gradient(tape_.function.meta(slots[slot])));
  }
}

void Sweep::pass_through(int index, const std::vector<bool>& wanted) {
  const Tape::Entry& entry = tape_.entries()[index];
  current_node_ = entry.instruction.node;
  DerivativeRequest request = {.wanted = wanted, .creates_graph = creates_graph_};
  ir::ValueIds tangents;
  bool is_usual = !creates_graph_;
  const ir::ValueIds slots = slots_of(entry.instruction);
  for (int slot = 0; slot < std::ssize(slots); ++slot) {
    const ir::ValueId tangent = tangents.emplace_back(gradient_at({index, slot}));
    request.tangents.push_back(tangent >= 0 ? &target_.meta(tangent) : nullptr);
    is_usual &= !entry.derivative->has_history[slot] ||
                (tangent >= 0 && target_.meta(tangent) == meta_of_gradient(tape_.function.meta(slots[slot])));
  }
  if (std::ranges::count(tangents, -1) == std::ssize(tangents)) return;
  for (std::size_t i = 0; i < wanted.size(); ++i) is_usual &= wanted[i] == entry.sources[i].has_value();

  ir::ValueIds inputs = forward_values_of(entry.instruction);
  std::shared_ptr<const Derivative> derivative =
      is_usual ? entry.derivative : derive(tape_.function, entry.instruction, request);
  bool is_usable =
      is_usual || (derivative && !derivative->uses.empty() && can_stand_alone(derivative->function));
  // The tape has only kept stores away from what the usual one saves.
  for (std::size_t i = 0; is_usable && i < inputs.size(); ++i)
    is_usable = entry.derivative->uses[i] || !derivative->uses[i];
  if (!is_usable) {
    if (creates_graph_) throw NotDifferentiable();
    conform(entry, tangents);
    derivative = entry.derivative;
  }

  for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i] = derivative->uses[i] ? import_(inputs[i]) : -1;
  inputs.append(tangents.begin(), tangents.end());
  const ir::ValueIds outputs = append(*derivative, inputs);
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i] && derivative->gradients[i] >= 0)
      send(*entry.sources[i], outputs[derivative->gradients[i]]);
  }
}

}  // namespace torchtrace
