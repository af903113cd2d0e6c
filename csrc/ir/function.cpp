#include "ir/function.h"

#include <algorithm>

namespace torchtrace::ir {

Value Value::number(c10::ScalarType dtype, std::optional<Size> size) {
  return {std::make_shared<TensorMeta>(TensorMeta{.dtype = static_cast<std::int8_t>(dtype)}), true, size};
}

c10::IValue example_number(const Value& number) {
  const c10::ScalarType dtype = dtype_of(*number.meta);
  if (dtype == c10::kBool) return true;
  return dtype == c10::kLong ? c10::IValue(1) : c10::IValue(1.0);
}

Position position_of(const Function& function, ValueId id, ValueId first) {
  Position position{id, 0};
  while (position.root >= first && function.values[position.root].base >= 0) {
    const Value& view = function.values[position.root];
    position = {view.base, position.offset + view.offset};
  }
  return position;
}

c10::Device device_of(const Function& function, const Instruction& instruction) {
  for (const ValueIds* ids : {&instruction.results, &instruction.operands}) {
    for (const ValueId id : *ids) {
      if (id >= 0 && !function.values[id].is_number) return torchtrace::device_of(function.meta(id));
    }
  }
  return c10::kCPU;
}

std::vector<std::span<const Instruction>> split_into_steps(const Function& function) {
  std::vector<std::span<const Instruction>> steps;
  const std::vector<Instruction>& all = function.instructions;
  for (auto first = all.begin(); first != all.end(); first += std::ssize(steps.back())) {
    const auto end = std::find_if_not(first, all.end(), std::mem_fn(&Instruction::is_in_stretch));
    steps.emplace_back(first, std::max(end, first + 1));
  }
  return steps;
}

bool must_run(const Function& function, const Instruction& instruction) {
  if (instruction.has_effect || !instruction.call) return instruction.has_effect;
  const auto numbers =
      std::ranges::count_if(instruction.operands, [&](ValueId id) { return function.values[id].is_number; });
  return numbers > 0 && numbers > std::ranges::count(instruction.call->parameters,
                                                     Parameter::Kind::WrappedNumber, &Parameter::kind);
}

std::vector<bool> find_escaping(const Function& function) {
  std::vector<bool> escapes(function.values.size());
  std::vector<int> home(function.values.size(), -1);
  int stretch = 0;
  for (const Instruction& instruction : function.instructions) {
    if (!instruction.is_in_stretch()) ++stretch;
    for_each_need(instruction, [&](ValueId id) {
      if (home[id] != stretch || instruction.kind == Instruction::Kind::Record) escapes[id] = true;
    });
    for (const ValueId id : instruction.results) {
      if (id >= 0 && instruction.is_in_stretch()) home[id] = stretch;
    }
  }
  for (const ValueId id : function.outputs) escapes[id] = true;
  return escapes;
}

}  // namespace torchtrace::ir
