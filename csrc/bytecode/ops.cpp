#include "bytecode/ops.h"

#include <array>
#include <bit>

#include "bytecode/code.h"

namespace torchtrace {
namespace {

struct OpRow {
  Op op;
  const char* name;
  const char* twin;
  int pops;
  int pushes;
  int pops_per_arg = 0;
};

constexpr OpRow kOps[] = {
    {Op::Nop, "Nop", "NOP", 0, 0},
    {Op::PopTop, "PopTop", "POP_TOP", 1, 0},
    {Op::PushNull, "PushNull", "PUSH_NULL", 0, 1},
    {Op::Copy, "Copy", "COPY", 0, 1},
    {Op::Swap, "Swap", "SWAP", 0, 0},
    {Op::LoadConst, "LoadConst", "LOAD_CONST", 0, 1},
    {Op::LoadLocal, "LoadLocal", "", 0, 1},
    {Op::TakeLocal, "TakeLocal", "LOAD_FAST_AND_CLEAR", 0, 1},
    {Op::StoreLocal, "StoreLocal", "STORE_FAST", 1, 0},
    {Op::DeleteLocal, "DeleteLocal", "DELETE_FAST", 0, 0},
    {Op::MakeCell, "MakeCell", "MAKE_CELL", 0, 0},
    {Op::LoadDeref, "LoadDeref", "LOAD_DEREF", 0, 1},
    {Op::StoreDeref, "StoreDeref", "STORE_DEREF", 1, 0},
    {Op::DeleteDeref, "DeleteDeref", "DELETE_DEREF", 0, 0},
    {Op::LoadGlobal, "LoadGlobal", "", 0, 1},
    {Op::StoreGlobal, "StoreGlobal", "STORE_GLOBAL", 1, 0},
    {Op::DeleteGlobal, "DeleteGlobal", "DELETE_GLOBAL", 0, 0},
    {Op::LoadAttr, "LoadAttr", "", 1, 1},
    {Op::StoreAttr, "StoreAttr", "STORE_ATTR", 2, 0},
    {Op::DeleteAttr, "DeleteAttr", "DELETE_ATTR", 1, 0},
    {Op::LoadSuperAttr, "LoadSuperAttr", "", 3, 1},
    {Op::LoadSpecial, "LoadSpecial", "", 1, 1},
    {Op::GetItem, "GetItem", "BINARY_SUBSCR", 2, 1},
    {Op::SetItem, "SetItem", "STORE_SUBSCR", 3, 0},
    {Op::DeleteItem, "DeleteItem", "DELETE_SUBSCR", 2, 0},
    {Op::GetSlice, "GetSlice", "BINARY_SLICE", 3, 1},
    {Op::SetSlice, "SetSlice", "STORE_SLICE", 4, 0},
    {Op::Unary, "Unary", "", 1, 1},
    {Op::Binary, "Binary", "BINARY_OP", 2, 1},
    {Op::Compare, "Compare", "", 2, 1},
    {Op::Is, "Is", "IS_OP", 2, 1},
    {Op::Contains, "Contains", "CONTAINS_OP", 2, 1},
    {Op::BuildTuple, "BuildTuple", "BUILD_TUPLE", 0, 1, 1},
    {Op::BuildList, "BuildList", "BUILD_LIST", 0, 1, 1},
    {Op::BuildSet, "BuildSet", "BUILD_SET", 0, 1, 1},
    {Op::BuildDict, "BuildDict", "BUILD_MAP", 0, 1, 2},
    {Op::BuildConstKeyDict, "BuildConstKeyDict", "BUILD_CONST_KEY_MAP", 1, 1, 1},
    {Op::BuildSlice, "BuildSlice", "BUILD_SLICE", 0, 1, 1},
    {Op::BuildString, "BuildString", "BUILD_STRING", 0, 1, 1},
    {Op::ListAppend, "ListAppend", "LIST_APPEND", 1, 0},
    {Op::ListExtend, "ListExtend", "LIST_EXTEND", 1, 0},
    {Op::SetAdd, "SetAdd", "SET_ADD", 1, 0},
    {Op::SetUpdate, "SetUpdate", "SET_UPDATE", 1, 0},
    {Op::DictAdd, "DictAdd", "MAP_ADD", 2, 0},
    {Op::DictUpdate, "DictUpdate", "DICT_UPDATE", 1, 0},
    {Op::DictMerge, "DictMerge", "DICT_MERGE", 1, 0},
    {Op::ListToTuple, "ListToTuple", "LIST_TO_TUPLE", 1, 1},
    {Op::Unpack, "Unpack", "UNPACK_SEQUENCE", 1, 0},
    {Op::UnpackStarred, "UnpackStarred", "UNPACK_EX", 1, 1},
    {Op::Convert, "Convert", "", 1, 1},
    {Op::Format, "Format", "", 1, 1, 1},
    {Op::Call, "Call", "", 2, 1, 1},
    {Op::CallUnpacked, "CallUnpacked", "", 3, 1, 1},
    {Op::MakeFunction, "MakeFunction", "MAKE_FUNCTION", 1, 1},
    {Op::SetFunctionPart, "SetFunctionPart", "SET_FUNCTION_ATTRIBUTE", 2, 1},
    {Op::Return, "Return", "RETURN_VALUE", 1, 0},
    {Op::Jump, "Jump", "JUMP_FORWARD", 0, 0},
    {Op::JumpIfTrue, "JumpIfTrue", "POP_JUMP_IF_TRUE", 1, 0},
    {Op::JumpIfFalse, "JumpIfFalse", "POP_JUMP_IF_FALSE", 1, 0},
    {Op::JumpIfNone, "JumpIfNone", "POP_JUMP_IF_NONE", 1, 0},
    {Op::JumpIfNotNone, "JumpIfNotNone", "POP_JUMP_IF_NOT_NONE", 1, 0},
    {Op::JumpIfTrueOrPop, "JumpIfTrueOrPop", "JUMP_IF_TRUE_OR_POP", 1, 0},
    {Op::JumpIfFalseOrPop, "JumpIfFalseOrPop", "JUMP_IF_FALSE_OR_POP", 1, 0},
    {Op::GetIter, "GetIter", "GET_ITER", 1, 1},
    {Op::ForIter, "ForIter", "FOR_ITER", 1, 2},
    {Op::StartGenerator, "StartGenerator", "RETURN_GENERATOR", 0, 1},
    {Op::Yield, "Yield", "YIELD_VALUE", 1, 1},
    {Op::GetYieldFromIter, "GetYieldFromIter", "GET_YIELD_FROM_ITER", 1, 1},
    {Op::YieldFrom, "YieldFrom", "", 2, 1},
    {Op::StopIterationToError, "StopIterationToError", "", 1, 1},
    {Op::Raise, "Raise", "RAISE_VARARGS", 0, 0, 1},
    {Op::Reraise, "Reraise", "RERAISE", 1, 0},
    {Op::PushExcInfo, "PushExcInfo", "PUSH_EXC_INFO", 1, 2},
    {Op::PopExcept, "PopExcept", "POP_EXCEPT", 1, 0},
    {Op::CheckExcMatch, "CheckExcMatch", "CHECK_EXC_MATCH", 2, 2},
    {Op::BeforeWith, "BeforeWith", "BEFORE_WITH", 1, 2},
    {Op::WithExceptStart, "WithExceptStart", "WITH_EXCEPT_START", 0, 1},
    {Op::ImportName, "ImportName", "IMPORT_NAME", 2, 1},
    {Op::ImportFrom, "ImportFrom", "IMPORT_FROM", 1, 2},
    {Op::GetLength, "GetLength", "GET_LEN", 1, 2},
    {Op::MatchMapping, "MatchMapping", "MATCH_MAPPING", 1, 2},
    {Op::MatchSequence, "MatchSequence", "MATCH_SEQUENCE", 1, 2},
    {Op::MatchKeys, "MatchKeys", "MATCH_KEYS", 2, 3},
    {Op::MatchClass, "MatchClass", "MATCH_CLASS", 3, 1},
    {Op::Untraceable, "Untraceable", "", 0, 0},
};

constexpr bool lists_every_op_in_order() {
  int index = 0;
  for (const OpRow& row : kOps) {
    if (row.op != static_cast<Op>(index++)) return false;
  }
  return kOps[index - 1].op == Op::Untraceable;
}
static_assert(lists_every_op_in_order());

const OpRow& row_of(Op op) { return kOps[static_cast<int>(op)]; }

struct Twins {
  Twins() {
    for (const OpRow& row : kOps) pair(row.op, row.twin);
    // The names that these have in 3.11.
    pair(Op::JumpIfTrue, "POP_JUMP_FORWARD_IF_TRUE");
    pair(Op::JumpIfFalse, "POP_JUMP_FORWARD_IF_FALSE");
    pair(Op::JumpIfNone, "POP_JUMP_FORWARD_IF_NONE");
    pair(Op::JumpIfNotNone, "POP_JUMP_FORWARD_IF_NOT_NONE");
  }

  void pair(Op op, const char* name) {
    const Opcode* opcode = opcode_named(name);
    if (opcode == nullptr) return;
    opcodes[static_cast<int>(op)] = opcode;
    ops[opcode->number] = op;
  }

  std::array<const Opcode*, std::size(kOps)> opcodes{};
  std::array<std::optional<Op>, 256> ops{};
};

const Twins& twins() {
  static const Twins all;
  return all;
}

}  // namespace

const Opcode* twin_of(Op op) { return twins().opcodes[static_cast<int>(op)]; }
std::optional<Op> twin_of(const Opcode& opcode) { return twins().ops[opcode.number]; }

StackUse stack_use(const Instruction& instruction, bool jumps) {
  const OpRow& row = row_of(instruction.op);
  const int arg = instruction.arg;
  switch (instruction.op) {
    case Op::Unpack: return {1, arg};
    case Op::UnpackStarred: return {1, (arg & 0xFF) + 1 + (arg >> 8)};
    case Op::MakeFunction: return {1 + std::popcount(static_cast<unsigned>(arg)), 1};
    case Op::JumpIfTrueOrPop:
    case Op::JumpIfFalseOrPop: return {1, jumps ? 1 : 0};
    case Op::ForIter: return {1, jumps ? 0 : 2};
    case Op::Untraceable: {
      const int effect = opcode_numbered(instruction.opcode).stack_effect(arg, jumps);
      return {std::max(-effect, 0), std::max(effect, 0)};
    }
    default: return {row.pops + row.pops_per_arg * arg, row.pushes};
  }
}

int stack_effect(const Instruction& instruction, bool jumps) {
  const auto [pops, pushes] = stack_use(instruction, jumps);
  return pushes - pops;
}

const char* op_name(Op op) { return row_of(op).name; }

bool op_falls_through(Op op) {
  return op != Op::Jump && op != Op::Return && op != Op::Raise && op != Op::Reraise;
}

}  // namespace torchtrace
