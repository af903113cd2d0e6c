#include "lower/tape.h"

#include <algorithm>
#include <ranges>

#include "lower/inlining.h"
#include "torch/leaves.h"

namespace torchtrace {

void Tape::restart(ir::ValueId first_value) {
  first_ = first_value;
  if (!entries_.empty()) restore({});
}

void Tape::restore(std::vector<Entry> entries) {
  entries_ = std::move(entries);
  history_.clear();
  saved_.clear();
  viewed_.clear();
  for (int entry = 0; entry < std::ssize(entries_); ++entry) index(entry);
}

void Tape::truncate(std::size_t count) {
  if (count == entries_.size()) return;
  entries_.resize(count);
  restore(std::move(entries_));
}

void Tape::spend(std::span<const int> entries) {
  for (const int entry : entries) entries_[entry].is_spent = true;
  restore(std::move(entries_));
}

std::optional<Tape::Source> Tape::source_of(ir::ValueId id) const {
  if (id < first_) return function.meta(id).requires_grad ? std::optional(Source{-1, id}) : std::nullopt;
  const auto found = history_.find(id);
  return found != history_.end() ? std::optional(found->second) : std::nullopt;
}

bool Tape::follow(std::size_t position) {
  for (; position < function.instructions.size(); ++position) {
    if (!follow_one(position)) return false;
  }
  return true;
}

// Autograd would have to update the tensor's views, or its base. What matmul returns is no view to it.
bool Tape::may_rewrite_history(ir::ValueId target) const {
  if (target < first_ || viewed_.contains(target)) return false;
  if (function.values[target].base < 0) return true;
  const auto defines = [&](const ir::Instruction& each) {
    return std::ranges::count(each.results, target) > 0;
  };
  const ir::ValueId base = function.values[target].base;
  return base >= first_ && function.values[base].base < 0 &&
         std::ranges::find_if(function.instructions | std::views::reverse, defines)->call->facts->name ==
             "_unsafe_view";
}

bool Tape::follow_one(std::size_t position) {
  const ir::Instruction& instruction = function.instructions[position];
  const bool is_store = instruction.kind == ir::Instruction::Kind::Store;
  if (is_store && saved_.contains(position_of(function, instruction.operands[0], first_).root)) return false;
  const auto has_history = [&](ir::ValueId id) { return source_of(id).has_value(); };
  if (!instruction.has_grad_mode || std::ranges::none_of(instruction.operands, has_history)) return true;
  if (!is_on_ || !instruction.call->facts->is_known ||
      (is_store && !may_rewrite_history(instruction.operands[0])))
    return false;

  Entry entry = {instruction, position};
  DerivativeRequest request;
  for (const ir::ValueId id : instruction.operands) {
    request.wanted.push_back(entry.sources.emplace_back(source_of(id)).has_value());
    if (request.wanted.back() && !is_trained_natively(function.meta(id))) return false;
  }
  entry.derivative = derive(function, instruction, request);
  if (!entry.derivative || !can_stand_alone(entry.derivative->function)) return false;
  symbols.assume(entry.derivative->conditions);
  if (std::ranges::count(entry.derivative->has_history, true) == 0) return true;
  entries_.push_back(std::move(entry));
  index(static_cast<int>(entries_.size()) - 1);
  return true;
}

void Tape::index(int entry) {
  const auto& [instruction, position, sources, derivative, is_spent] = entries_[entry];
  const ir::ValueIds slots = slots_of(instruction);
  for (int slot = 0; slot < std::ssize(slots); ++slot) {
    if (derivative->has_history[slot]) history_[slots[slot]] = {entry, slot};
  }
  if (instruction.kind == ir::Instruction::Kind::View) viewed_.insert(instruction.operands[0]);
  const ir::ValueIds values = forward_values_of(instruction);
  for (std::size_t i = 0; i < values.size() && !is_spent; ++i) {
    if (derivative->uses[i]) saved_.insert(position_of(function, values[i], first_).root);
  }
}

ir::ValueIds forward_values_of(const ir::Instruction& instruction) {
  ir::ValueIds values = instruction.operands;
  values.append(instruction.results.begin(), instruction.results.end());
  return values;
}

}  // namespace torchtrace
