#include "bytecode/raw.h"
#include "bytecode/tables.h"

namespace torchtrace {
namespace {

std::string_view bytes_of(PyObject* bytes) {
  return {PyBytes_AS_STRING(bytes), static_cast<std::size_t>(PyBytes_GET_SIZE(bytes))};
}

// Gives each instruction the value of the run that it lies in. Both are in the order of the code.
template <typename Value>
void spread(const std::vector<Run<Value>>& runs, std::vector<RawInstruction>& instructions,
            Value RawInstruction::* field) {
  auto run = runs.begin();
  for (RawInstruction& instruction : instructions) {
    const int unit = instruction.offset / 2;
    while (run != runs.end() && run->end <= unit) ++run;
    if (run == runs.end()) return;
    if (run->start <= unit) instruction.*field = run->value;
  }
}

}  // namespace

std::vector<RawInstruction> disassemble(PyCodeObject* code) {
  // This copy is free of specialized and instrumented opcodes.
  const Ref bytecode = steal_or_throw(PyCode_GetCode(code));
  const std::string_view bytes = bytes_of(bytecode);
  const int unit_count = static_cast<int>(bytes.size() / 2);

  std::vector<RawInstruction> instructions;
  instructions.reserve(unit_count / 2);
  std::vector<int> index_at(unit_count, -1);
  int arg = 0;
  for (int unit = 0; unit < unit_count;) {
    const int offset = 2 * unit;
    const Opcode& opcode = opcode_numbered(bytes[offset]);
    index_at[unit] = static_cast<int>(instructions.size());
    arg = arg << 8 | static_cast<unsigned char>(bytes[offset + 1]);
    unit += 1 + opcode.cache_size;
    if (&opcode == "EXTENDED_ARG"_op) continue;

    RawInstruction instruction{.opcode = &opcode, .arg = std::exchange(arg, 0), .offset = offset};
    if (opcode.operand == OperandKind::ForwardJump) instruction.target = unit + instruction.arg;
    if (opcode.operand == OperandKind::BackwardJump) instruction.target = unit - instruction.arg;
    instructions.push_back(instruction);
  }

  spread(read_line_table(bytes_of(code->co_linetable), code->co_firstlineno), instructions,
         &RawInstruction::position);
  spread(read_exception_table(bytes_of(code->co_exceptiontable)), instructions, &RawInstruction::handler);

  const auto turn_into_index = [&](int& target) {
    if (target < 0 || target >= unit_count || index_at[target] < 0) {
      throw_python(PyExc_ValueError, "a jump in " + repr_of(as_object(code)) + " leads to no instruction");
    }
    target = index_at[target];
  };
  for (RawInstruction& instruction : instructions) {
    if (instruction.opcode->is_jump()) turn_into_index(instruction.target);
    if (instruction.handler.exists()) turn_into_index(instruction.handler.target);
  }
  return instructions;
}

}  // namespace torchtrace
