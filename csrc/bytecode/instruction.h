// One instruction set for every supported Python. Stack depths are those of the running CPython, nulls
// included, so that a frame stopped before any instruction can be continued by real bytecode.
#pragma once

#include <cstdint>

#include "python/ref.h"

namespace torchtrace {

// Stack effects read "before -- after", top last. `arg`, `object` and `target` are Instruction's fields.
enum class Op : std::uint8_t {
  Nop,
  PopTop,    // value --
  PushNull,  // -- null
  Copy,      // pushes the arg-th item from the top (1 is the top)
  Swap,      // exchanges the top with the arg-th item

  // `arg` indexes Code::local_names. The slot of a cell or free variable holds the cell itself.
  LoadConst,     // -- object
  LoadLocal,     // -- value; also loads cells for closures
  TakeLocal,     // -- value or null; leaves the slot unbound
  StoreLocal,    // value or null --
  DeleteLocal,   // --
  MakeCell,      // wraps the slot's value, if any, in a new cell
  LoadDeref,     // -- contents
  StoreDeref,    // value --
  DeleteDeref,   // --
  LoadGlobal,    // -- value; `object` is the name, as in the next five
  StoreGlobal,   // value --
  DeleteGlobal,  // --

  LoadAttr,       // owner -- attribute; a method load is this and a null
  StoreAttr,      // value, owner --
  DeleteAttr,     // owner --
  LoadSuperAttr,  // super, class, self -- attribute; arg is 1 if super was given its two arguments
  LoadSpecial,    // owner -- the bound special method named `object`
  GetItem,        // container, key -- item
  SetItem,        // value, container, key --
  DeleteItem,     // container, key --
  GetSlice,       // container, start, stop -- item
  SetSlice,       // value, container, start, stop --

  Unary,     // operand -- result; arg is a UnaryOperator
  Binary,    // left, right -- result; arg is a BinaryOperator, with kInPlace added for `+=` and its like
  Compare,   // left, right -- result, not converted to bool; arg is Py_LT ... Py_GE
  Is,        // left, right -- bool; arg is 1 for `is not`
  Contains,  // item, container -- bool; arg is 1 for `not in`

  BuildTuple,         // arg items -- tuple
  BuildList,          // arg items -- list
  BuildSet,           // arg items -- set
  BuildDict,          // arg (key, value) pairs -- dict
  BuildConstKeyDict,  // arg values, tuple of keys -- dict
  BuildSlice,         // arg (2 or 3) items -- slice
  BuildString,        // arg strings -- string
  // These add to the collection that is the arg-th item once their operands are popped.
  ListAppend,     // item --
  ListExtend,     // iterable --
  SetAdd,         // item --
  SetUpdate,      // iterable --
  DictAdd,        // key, value --
  DictUpdate,     // mapping --
  DictMerge,      // mapping -- ; a repeated key is an error
  ListToTuple,    // list -- tuple
  Unpack,         // iterable -- arg items, the first on top
  UnpackStarred,  // iterable -- (arg & 0xFF) items, a list, (arg >> 8) items; the first on top
  Convert,        // value -- string; arg is 's', 'r' or 'a'
  Format,         // value, spec if arg is 1 -- string

  // Two slots lie under the arguments of a call. If either is null, the other is the callee;
  // otherwise they are the callee and its first argument.
  Call,             // two slots, arg arguments -- result; `object` is null or the names of the last arguments
  CallUnpacked,     // two slots, iterable, mapping or null if arg is 1 -- result
  MakeFunction,     // one item for each FunctionPart in arg (lowest first), code -- function
  SetFunctionPart,  // value, function -- function; arg is one FunctionPart
  Return,           // value --

  Jump,
  JumpIfTrue,        // value -- ; any value: its truth is taken here
  JumpIfFalse,       // value --
  JumpIfNone,        // value --
  JumpIfNotNone,     // value --
  JumpIfTrueOrPop,   // value -- value if it jumps
  JumpIfFalseOrPop,  // value -- value if it jumps
  GetIter,           // iterable -- iterator
  ForIter,           // iterator -- iterator, item; when exhausted, pops the iterator and jumps

  StartGenerator,        // -- None; ends the set-up of a generator, whose first resumption goes on from here
  Yield,                 // value -- what was sent
  GetYieldFromIter,      // iterable -- iterator
  YieldFrom,             // iterator, None -- the iterator's return value; the whole delegation loop
  StopIterationToError,  // exception -- exception; a StopIteration becomes a RuntimeError

  Raise,            // arg items (none, exception, or exception and cause) --
  Reraise,          // exception --
  PushExcInfo,      // exception -- previously handled exception or None, exception
  PopExcept,        // previously handled exception --
  CheckExcMatch,    // exception, type -- exception, bool
  BeforeWith,       // manager -- bound __exit__, result of __enter__
  WithExceptStart,  // -- result of __exit__, which is the arg-th item; the exception is on top

  ImportName,  // level, names -- module; `object` is its name
  ImportFrom,  // module -- module, attribute named `object`

  GetLength,      // subject -- subject, length
  MatchMapping,   // subject -- subject, bool
  MatchSequence,  // subject -- subject, bool
  MatchKeys,      // subject, keys -- subject, keys, tuple of values or None
  MatchClass,     // subject, class, names -- tuple of attributes or None; arg positional patterns

  // Anything else (class bodies, async, except*). `object` is the opcode's name. It can be copied, not
  // traced.
  Untraceable,
};

enum class UnaryOperator : std::uint8_t { Negative, Positive, Invert, Not, ToBool };

// In the order of CPython's NB_ constants.
enum class BinaryOperator : std::uint8_t {
  Add,
  And,
  FloorDivide,
  LeftShift,
  MatrixMultiply,
  Multiply,
  Remainder,
  Or,
  Power,
  RightShift,
  Subtract,
  TrueDivide,
  Xor,
};
constexpr int kInPlace = 13;

enum FunctionPart : std::uint8_t {
  kDefaults = 1,
  kKeywordDefaults = 2,
  kAnnotations = 4,  // a flat tuple of names and values
  kClosure = 8,
  kAnnotate = 16,  // a function that computes the annotations
};

// A span of source text; -1 where it is unknown.
struct Position {
  int line = -1;
  int end_line = -1;
  int column = -1;
  int end_column = -1;
  bool operator==(const Position&) const = default;
};

// Where an exception goes: the stack is cut to `depth`, then gets an int if `pushes_lasti`, then the
// exception.
struct Handler {
  int target = -1;  // an index into Code::instructions; -1 if the exception leaves the frame
  int depth = 0;
  bool pushes_lasti = false;
  bool exists() const { return target >= 0; }
  bool operator==(const Handler&) const = default;
};

struct Instruction {
  Op op = Op::Nop;
  int arg = 0;
  PyObject* object = nullptr;  // kept alive by the Code
  int target = -1;             // for jumps, an index into Code::instructions
  int offset = 0;              // in bytes, as `dis` shows it; the parts of a split opcode share theirs
  Position position{};
  Handler handler{};
  std::uint8_t opcode = 0;  // for Untraceable, the real opcode; `arg` is then its real argument
  bool keeps_gil = false;   // for a Call in new code: CPython may not switch threads after it
};

}  // namespace torchtrace
