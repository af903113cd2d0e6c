#include <stdexcept>

#include "bytecode/raw.h"
#include "bytecode/tables.h"

namespace torchtrace {
namespace {

using Instructions = std::span<const RawInstruction>;

int prefix_count(int arg) { return arg > 0xFFFFFF ? 3 : arg > 0xFFFF ? 2 : arg > 0xFF ? 1 : 0; }

struct Layout {
  std::vector<int> args;
  std::vector<int> starts;  // the first code unit of each instruction, then the end of the code
};

// A jump that gains an EXTENDED_ARG lengthens other jumps. Starting from the shortest, they only grow, so
// this settles.
Layout lay_out(Instructions instructions) {
  const std::size_t count = instructions.size();
  Layout layout{std::vector<int>(count), std::vector<int>(count + 1)};
  auto& [args, starts] = layout;
  for (std::size_t i = 0; i < count; ++i)
    args[i] = instructions[i].opcode->is_jump() ? 0 : instructions[i].arg;

  for (bool grew = true; std::exchange(grew, false);) {
    for (std::size_t i = 0; i < count; ++i) {
      starts[i + 1] = starts[i] + prefix_count(args[i]) + 1 + instructions[i].opcode->cache_size;
    }
    for (std::size_t i = 0; i < count; ++i) {
      const Opcode& opcode = *instructions[i].opcode;
      if (!opcode.is_jump()) continue;
      const int ahead = starts.at(instructions[i].target) - starts[i + 1];
      const int distance = opcode.operand == OperandKind::ForwardJump ? ahead : -ahead;
      if (distance < 0) throw std::logic_error(str_of(opcode.name) + " goes the wrong way");
      grew |= prefix_count(distance) != prefix_count(args[i]);
      args[i] = distance;
    }
  }
  return layout;
}

std::string write_bytecode(Instructions instructions, const Layout& layout) {
  std::string bytes;
  const auto put = [&](const Opcode* opcode, int arg) {
    bytes.push_back(static_cast<char>(opcode->number));
    bytes.push_back(static_cast<char>(arg & 0xFF));
  };
  for (std::size_t i = 0; i < instructions.size(); ++i) {
    const int arg = layout.args[i];
    for (int prefix = prefix_count(arg); prefix > 0; --prefix) put("EXTENDED_ARG"_op, arg >> (8 * prefix));
    put(instructions[i].opcode, arg);
    bytes.resize(2 * static_cast<std::size_t>(layout.starts[i + 1]));  // the cache starts as zeros
  }
  return bytes;
}

template <typename Value>
std::vector<Run<Value>> runs_of(Instructions instructions, const Layout& layout,
                                Value RawInstruction::* field) {
  std::vector<Run<Value>> runs;
  for (std::size_t i = 0; i < instructions.size(); ++i) {
    const Value& value = instructions[i].*field;
    if (runs.empty() || runs.back().value != value)
      runs.push_back({.start = layout.starts[i], .value = value});
    runs.back().end = layout.starts[i + 1];
  }
  return runs;
}

std::vector<Run<Handler>> handler_runs(Instructions instructions, const Layout& layout) {
  std::vector<Run<Handler>> runs = runs_of(instructions, layout, &RawInstruction::handler);
  std::erase_if(runs, [](const Run<Handler>& run) { return !run.value.exists(); });
  for (Run<Handler>& run : runs) run.value.target = layout.starts.at(run.value.target);
  return runs;
}

int stack_size(Instructions instructions) {
  std::vector<int> depths(instructions.size(), -1);
  std::vector<int> pending;
  int deepest = 0;
  const auto reach = [&](int index, int depth) {
    if (depth < 0) throw std::logic_error("the bytecode pops an empty stack");
    deepest = std::max(deepest, depth);
    if (depths.at(index) == depth) return;
    if (depths[index] >= 0) throw std::logic_error("the bytecode's stack depth depends on the path taken");
    depths[index] = depth;
    pending.push_back(index);
  };

  reach(0, 0);
  while (!pending.empty()) {
    const int index = pending.back();
    pending.pop_back();
    const auto& [opcode, arg, target, offset, position, handler] = instructions[index];
    if (handler.exists()) reach(handler.target, handler.depth + (handler.pushes_lasti ? 2 : 1));
    // END_ASYNC_FOR's target only tells monitoring tools which loop it ends.
    if (opcode->is_jump() && opcode != "END_ASYNC_FOR"_op) {
      reach(target, depths[index] + opcode->stack_effect(arg, true));
    }
    if (opcode->falls_through) reach(index + 1, depths[index] + opcode->stack_effect(arg, false));
  }
  return deepest;
}

Ref make_bytes(const std::string& bytes) {
  return steal_or_throw(PyBytes_FromStringAndSize(bytes.data(), std::ssize(bytes)));
}

}  // namespace

Ref assemble(std::span<const RawInstruction> instructions, int first_line) {
  const Layout layout = lay_out(instructions);
  const auto positions = runs_of(instructions, layout, &RawInstruction::position);

  Ref fields = steal_or_throw(PyDict_New());
  const auto set = [&](PyObject* name, const Ref& value) { check(PyDict_SetItem(fields, name, value)); };
  set("co_code"_py, make_bytes(write_bytecode(instructions, layout)));
  set("co_linetable"_py, make_bytes(write_line_table(positions, first_line)));
  set("co_exceptiontable"_py, make_bytes(write_exception_table(handler_runs(instructions, layout))));
  set("co_stacksize"_py, make_int(stack_size(instructions)));
  return fields;
}

Ref replace_fields(PyCodeObject* code, PyObject* fields) {
  return steal_or_throw(PyObject_VectorcallDict(attribute(as_object(code), "replace"), nullptr, 0, fields));
}

}  // namespace torchtrace
