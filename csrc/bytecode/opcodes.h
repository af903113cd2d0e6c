// The running CPython's real opcodes. They are found by name, so the same source compiles for every version
// and asks what a Python has instead of which one it is.
#pragma once

#include <cstdint>
#include <string_view>

#include "python/objects.h"

namespace torchtrace {

enum class OperandKind : std::uint8_t { None, Number, Constant, Name, Local, ForwardJump, BackwardJump };

struct Opcode {
  std::uint8_t number = 0;
  PyObject* name = nullptr;
  OperandKind operand = OperandKind::None;
  int cache_size = 0;  // the code units of inline cache that follow it
  bool falls_through = true;

  bool is_jump() const { return operand == OperandKind::ForwardJump || operand == OperandKind::BackwardJump; }
  int stack_effect(int arg, bool jumps) const;
};

const Opcode& opcode_numbered(std::uint8_t number);
// Null if this Python has no such opcode.
const Opcode* opcode_named(std::string_view name);

// "LOAD_FAST"_op is opcode_named("LOAD_FAST"), looked up once.
template <Literal Name>
const Opcode* operator""_op() {
  static const Opcode* const opcode = opcode_named(Name.text);
  return opcode;
}

// The conventions that changed while the opcodes kept their names.

// Whether the null of a call's two slots lies above the callee.
constexpr bool kNullAboveCallee = PY_MINOR_VERSION >= 13;
// Whether LOAD_ATTR's lowest bit asks for a method.
constexpr bool kLoadAttrHasMethodBit = PY_MINOR_VERSION >= 12;
// Whether CALL_FUNCTION_EX always has a slot for keywords, which may hold null.
constexpr bool kAlwaysKeywordsSlot = PY_MINOR_VERSION >= 14;
// How many bits of COMPARE_OP's argument lie under the comparison, and the one that asks for a bool.
constexpr int kCompareShift = PY_MINOR_VERSION >= 13 ? 5 : PY_MINOR_VERSION == 12 ? 4 : 0;
constexpr int kCompareToBool = PY_MINOR_VERSION >= 13 ? 16 : 0;
// How many instructions at FOR_ITER's target only clean up after the loop.
constexpr int kLoopCleanupLength = PY_MINOR_VERSION >= 13 ? 2 : PY_MINOR_VERSION == 12 ? 1 : 0;
// Where WITH_EXCEPT_START finds __exit__, counted from the top.
constexpr int kExitDepth = PY_MINOR_VERSION >= 14 ? 5 : 4;

// Arguments with a meaning of their own.

constexpr int kSubscript = 26;  // of BINARY_OP

constexpr int kIntrinsicStopIteration = 3;  // of CALL_INTRINSIC_1
constexpr int kIntrinsicPositive = 5;
constexpr int kIntrinsicListToTuple = 6;

constexpr std::string_view kConversions = " sra";  // indexed by CONVERT_VALUE and FORMAT_VALUE's low bits
constexpr int kFormatHasSpec = 4;

}  // namespace torchtrace
