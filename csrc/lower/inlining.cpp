#include "lower/inlining.h"

#include <algorithm>
#include <ranges>

#include "torch/cuda_driver.h"

namespace torchtrace {
namespace {

using ir::Instruction;
using ir::ValueId;

bool can_store(const ir::Function& function, const Instruction& store, ValueId first, Stores stores) {
  const OperatorFacts& facts = *store.call->facts;
  if (facts.form != OperatorFacts::Form::InPlace || facts.written != std::vector{0} ||
      store.call->parameters[0].kind != ir::Parameter::Kind::Operand) {
    return false;
  }
  const TensorMeta& target = function.meta(store.operands[0]);
  const ir::Position position = position_of(function, store.operands[0], first);
  if ((position.root < first && stores == Stores::OnlyToOwn) || !has_distinct_elements(target)) return false;
  // For any other overlap eager raises, or reads what it has just written.
  return std::ranges::all_of(store.operands | std::views::drop(1), [&](ValueId id) {
    const ir::Position other = position_of(function, id, first);
    const TensorMeta& meta = function.meta(id);
    return other.root != position.root ||
           ((facts.has(OperatorFacts::kElementwise) || facts.name == "copy") &&
            other.offset == position.offset && meta.all_sizes() == target.all_sizes() &&
            meta.all_strides() == target.all_strides());
  });
}

bool suits_stretch(const ir::Function& function, const Instruction& instruction, ValueId first,
                   Stores stores) {
  const ir::Call& call = *instruction.call;
  if (call.op.hasTag(at::Tag::inplace_view) || call.facts->has(OperatorFacts::kSeesStorage)) return false;
  if (instruction.kind == Instruction::Kind::Store) return can_store(function, instruction, first, stores);
  if (instruction.kind == Instruction::Kind::Compute) return true;
  return call.facts->form == OperatorFacts::Form::View &&
         std::ranges::all_of(instruction.results, [&](ValueId id) {
           return id >= 0 && function.values[id].base == instruction.operands[0] &&
                  function.meta(id).dtype == function.meta(instruction.operands[0]).dtype;
         });
}

}  // namespace

std::optional<c10::Device> device_for_stretch(const ir::Function& recording) {
  std::optional<c10::Device> device;
  for (const ir::Value& value : recording.values) {
    if (value.is_number) continue;
    const c10::Device own = device_of(*value.meta);
    if (value.meta->is_conj || value.meta->is_neg || own != device.value_or(own)) return std::nullopt;
    device = own;
  }
  if (!device) return c10::kCPU;
  return device->is_cpu() || (device->is_cuda() && cuda::is_available()) ? device : std::nullopt;
}

ir::ValueIds inline_call(ir::Function& function, const ir::Function& recording,
                         std::span<const ValueId> operands, NodeId node) {
  const ValueId shift = std::ssize(function.values) - std::ssize(operands);
  const auto renumber = [&](ValueId& id) {
    if (id >= 0) id = id < std::ssize(operands) ? operands[id] : id + shift;
  };
  for (const ir::Value& value : std::span(recording.values).subspan(operands.size()))
    renumber(function.values.emplace_back(value).base);
  for (const Instruction& recorded : recording.instructions) {
    Instruction& instruction = function.instructions.emplace_back(recorded);
    instruction.node = node;
    instruction.has_grad_mode = c10::GradMode::is_enabled();
    std::ranges::for_each(instruction.operands, renumber);
    std::ranges::for_each(instruction.results, renumber);
  }
  ir::ValueIds outputs(recording.outputs);
  std::ranges::for_each(outputs, renumber);
  return outputs;
}

bool can_stand_alone(const ir::Function& recording) {
  return device_for_stretch(recording) &&
         std::ranges::all_of(recording.instructions, [&](const Instruction& each) {
           return suits_stretch(recording, each, std::ssize(recording.inputs), Stores::OnlyToOwn);
         });
}

std::optional<ir::ValueIds> inline_into_stretch(ir::Function& function, const ir::Function& recording,
                                                std::span<const ValueId> operands, NodeId node, ValueId first,
                                                Stores stores) {
  const std::size_t value_count = function.values.size();
  const std::size_t instruction_count = function.instructions.size();
  ir::ValueIds outputs = inline_call(function, recording, operands, node);
  const auto suits = [&](const Instruction& instruction) {
    return suits_stretch(function, instruction, first, stores);
  };
  if (std::ranges::all_of(std::span(function.instructions).subspan(instruction_count), suits)) return outputs;
  function.values.resize(value_count);
  function.instructions.resize(instruction_count);
  return std::nullopt;
}

}  // namespace torchtrace
