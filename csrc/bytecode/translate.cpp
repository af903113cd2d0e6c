#include "bytecode/translate.h"

#include <array>

#include "bytecode/code.h"
#include "bytecode/ops.h"

namespace torchtrace {
namespace {

// Turns each real instruction into none, one or several Ops. Until `run` ends, targets index the real ones.
class Translator {
 public:
  Translator(PyCodeObject* code, std::span<const RawInstruction> raw) : code_(code), raw_(raw) {}

  std::vector<Instruction> run() && {
    std::vector<int> first_op(raw_.size());
    ops_.reserve(raw_.size() + raw_.size() / 4);
    for (; index_ < raw_.size(); ++index_) {
      first_op[index_] = static_cast<int>(ops_.size());
      const Rule& rule = rules()[current().opcode->number];
      (this->*rule.apply)(rule.datum);
    }
    for (Instruction& instruction : ops_) {
      if (instruction.target >= 0) instruction.target = first_op.at(instruction.target);
      if (instruction.handler.exists()) instruction.handler.target = first_op[instruction.handler.target];
    }
    return std::move(ops_);
  }

 private:
  // Related opcodes share a function, and tell it apart by a datum.
  struct Rule {
    void (Translator::*apply)(int datum) = &Translator::twin;
    int datum = 0;
  };
  static const std::array<Rule, 256>& rules();

  const RawInstruction& current() const { return raw_[index_]; }
  int arg() const { return current().arg; }
  bool next_is(const Opcode* opcode) const {
    return index_ + 1 < raw_.size() && raw_[index_ + 1].opcode == opcode;
  }
  static PyObject* item(PyObject* tuple, int index) {
    PyObject* found = PyTuple_GetItem(tuple, index);
    if (found == nullptr) throw PythonError();
    return found;
  }
  PyObject* constant(int index) const { return item(code_->co_consts, index); }
  PyObject* name(int index) const { return item(code_->co_names, index); }

  Handler handler() const {
    const Handler& real = current().handler;
    if (!real.exists()) return {};
    const RawInstruction& first = raw_[real.target];
    const bool is_implicit = first.opcode == "CALL_INTRINSIC_1"_op && first.arg == kIntrinsicStopIteration;
    return is_implicit ? Handler{} : real;
  }

  Instruction& add(Op op, int arg = 0, PyObject* object = nullptr) {
    return ops_.emplace_back(Instruction{.op = op,
                                         .arg = arg,
                                         .object = object,
                                         .offset = current().offset,
                                         .position = current().position,
                                         .handler = handler()});
  }

  void add_unary(UnaryOperator which) { add(Op::Unary, static_cast<int>(which)); }

  // Makes the two slots of a call from the callee on top.
  void add_null() {
    add(Op::PushNull);
    if (!kNullAboveCallee) add(Op::Swap, 2);
  }

  // A branch and `not` take the truth of any value themselves.
  void add_to_bool() {
    if (next_is("POP_JUMP_IF_TRUE"_op) || next_is("POP_JUMP_IF_FALSE"_op) || next_is("UNARY_NOT"_op)) return;
    add_unary(UnaryOperator::ToBool);
  }

  void add_untraceable() {
    add(Op::Untraceable, arg(), current().opcode->name).opcode = current().opcode->number;
  }

  void twin(int /*datum*/) {
    const std::optional<Op> op = twin_of(*current().opcode);
    if (op) {
      same_as(static_cast<int>(*op));
    } else {
      add_untraceable();
    }
  }

  void same_as(int datum) {
    const Op op = static_cast<Op>(datum);
    switch (current().opcode->operand) {
      case OperandKind::None: add(op); break;
      case OperandKind::Number:
      case OperandKind::Local: add(op, arg()); break;
      case OperandKind::Constant: add(op, 0, constant(arg())); break;
      case OperandKind::Name: add(op, 0, name(arg())); break;
      case OperandKind::ForwardJump:
      case OperandKind::BackwardJump: add(op).target = current().target; break;
    }
  }

  void without_arg(int datum) { add(static_cast<Op>(datum)); }

  void nothing(int /*datum*/) {}

  // The datum is how many of the two are stores, which come first.
  void two_locals(int stores) {
    add(stores >= 1 ? Op::StoreLocal : Op::LoadLocal, arg() >> 4);
    add(stores >= 2 ? Op::StoreLocal : Op::LoadLocal, arg() & 15);
  }

  void load_const(int /*datum*/) {
    if (next_is("CALL_KW"_op)) {
      keyword_names_ = constant(arg());
    } else {
      add(Op::LoadConst, 0, constant(arg()));
    }
  }

  // CPython never frees a small int.
  void load_small_int(int /*datum*/) { add(Op::LoadConst, 0, make_int(arg())); }

  void load_assertion_error(int /*datum*/) { add(Op::LoadConst, 0, PyExc_AssertionError); }

  // An entry of one of the `opcode` module's lists, whose items all live as long as the interpreter.
  PyObject* listed(const char* list) const {
    return steal_or_throw(PySequence_GetItem(imported("opcode", list), arg()));
  }

  void load_common_constant(int /*datum*/) { add(Op::LoadConst, 0, listed("_common_constants")); }

  void return_const(int /*datum*/) {
    add(Op::LoadConst, 0, constant(arg()));
    add(Op::Return);
  }

  void load_global(int /*datum*/) {
    const bool with_null = (arg() & 1) != 0;
    if (with_null && !kNullAboveCallee) add(Op::PushNull);
    add(Op::LoadGlobal, 0, name(arg() >> 1));
    if (with_null && kNullAboveCallee) add(Op::PushNull);
  }

  void load_attr(int /*datum*/) {
    add(Op::LoadAttr, 0, name(kLoadAttrHasMethodBit ? arg() >> 1 : arg()));
    if (kLoadAttrHasMethodBit && (arg() & 1) != 0) add_null();
  }

  void load_method(int /*datum*/) {
    add(Op::LoadAttr, 0, name(arg()));
    add_null();
  }

  void load_super_attr(int /*datum*/) {
    add(Op::LoadSuperAttr, arg() >> 1 & 1, name(arg() >> 2));
    if ((arg() & 1) != 0) add_null();
  }

  void load_special(int /*datum*/) {
    add(Op::LoadSpecial, 0, listed("_special_method_names"));
    add_null();
  }

  void unary(int which) { add(Op::Unary, which); }

  void to_bool(int /*datum*/) { add_to_bool(); }

  void binary(int /*datum*/) {
    if (arg() == kSubscript) {
      add(Op::GetItem);
    } else {
      add(Op::Binary, arg());
    }
  }

  void compare(int /*datum*/) {
    add(Op::Compare, arg() >> kCompareShift);
    if ((arg() & kCompareToBool) != 0) add_to_bool();
  }

  void intrinsic(int /*datum*/) {
    switch (arg()) {
      case kIntrinsicStopIteration: add(Op::StopIterationToError); break;
      case kIntrinsicPositive: add_unary(UnaryOperator::Positive); break;
      case kIntrinsicListToTuple: add(Op::ListToTuple); break;
      default: add_untraceable();
    }
  }

  void convert(int /*datum*/) { add(Op::Convert, kConversions[arg() & 3]); }

  void format(int has_spec) { add(Op::Format, has_spec); }

  void convert_and_format(int /*datum*/) {
    const bool has_spec = (arg() & kFormatHasSpec) != 0;
    if ((arg() & 3) != 0) {
      if (has_spec) add(Op::Swap, 2);
      convert(0);
      if (has_spec) add(Op::Swap, 2);
    }
    format(has_spec ? 1 : 0);
  }

  void keyword_names(int /*datum*/) { keyword_names_ = constant(arg()); }

  void call(int /*datum*/) {
    if (current().opcode == "CALL_KW"_op && keyword_names_ == nullptr) {
      add_untraceable();
    } else {
      add(Op::Call, arg(), std::exchange(keyword_names_, nullptr));
    }
  }

  void call_unpacked(int /*datum*/) { add(Op::CallUnpacked, kAlwaysKeywordsSlot ? 1 : arg() & 1); }

  void for_iter(int /*datum*/) { add(Op::ForIter).target = current().target + kLoopCleanupLength; }

  // Jumping to the end of the delegation loop leaves the rest of it, and its own handler, unreachable.
  void send(int /*datum*/) {
    add(Op::YieldFrom);
    add(Op::Jump).target = current().target;
  }

  void with_except_start(int /*datum*/) { add(Op::WithExceptStart, kExitDepth); }

  PyCodeObject* code_;
  std::span<const RawInstruction> raw_;
  std::size_t index_ = 0;
  PyObject* keyword_names_ = nullptr;  // for the coming call
  std::vector<Instruction> ops_;
};

// An opcode that is not listed becomes its twin, or else Untraceable.
const std::array<Translator::Rule, 256>& Translator::rules() {
  static const auto by_number = [] {
    using T = Translator;
    const auto as = [](Op op) { return Rule{&T::same_as, static_cast<int>(op)}; };
    const auto unary = [](UnaryOperator which) { return Rule{&T::unary, static_cast<int>(which)}; };
    const std::pair<const char*, Rule> rows[] = {
        {"RESUME", {&T::nothing}},
        {"COPY_FREE_VARS", {&T::nothing}},
        {"NOT_TAKEN", {&T::nothing}},
        {"PRECALL", {&T::nothing}},
        {"END_SEND", {&T::nothing}},
        {"POP_ITER", as(Op::PopTop)},
        {"LOAD_FAST", as(Op::LoadLocal)},
        {"LOAD_FAST_CHECK", as(Op::LoadLocal)},
        {"LOAD_FAST_BORROW", as(Op::LoadLocal)},
        {"LOAD_CLOSURE", as(Op::LoadLocal)},
        {"LOAD_FAST_LOAD_FAST", {&T::two_locals, 0}},
        {"LOAD_FAST_BORROW_LOAD_FAST_BORROW", {&T::two_locals, 0}},
        {"STORE_FAST_LOAD_FAST", {&T::two_locals, 1}},
        {"STORE_FAST_STORE_FAST", {&T::two_locals, 2}},
        {"LOAD_CONST", {&T::load_const}},
        {"LOAD_SMALL_INT", {&T::load_small_int}},
        {"LOAD_ASSERTION_ERROR", {&T::load_assertion_error}},
        {"LOAD_COMMON_CONSTANT", {&T::load_common_constant}},
        {"RETURN_CONST", {&T::return_const}},
        {"LOAD_GLOBAL", {&T::load_global}},
        {"LOAD_ATTR", {&T::load_attr}},
        {"LOAD_METHOD", {&T::load_method}},
        {"LOAD_SUPER_ATTR", {&T::load_super_attr}},
        {"LOAD_SPECIAL", {&T::load_special}},
        {"UNARY_NEGATIVE", unary(UnaryOperator::Negative)},
        {"UNARY_POSITIVE", unary(UnaryOperator::Positive)},
        {"UNARY_INVERT", unary(UnaryOperator::Invert)},
        {"UNARY_NOT", unary(UnaryOperator::Not)},
        {"TO_BOOL", {&T::to_bool}},
        {"BINARY_OP", {&T::binary}},
        {"COMPARE_OP", {&T::compare}},
        {"CALL_INTRINSIC_1", {&T::intrinsic}},
        {"CONVERT_VALUE", {&T::convert}},
        {"FORMAT_SIMPLE", {&T::format, 0}},
        {"FORMAT_WITH_SPEC", {&T::format, 1}},
        {"FORMAT_VALUE", {&T::convert_and_format}},
        {"KW_NAMES", {&T::keyword_names}},
        {"CALL", {&T::call}},
        {"CALL_KW", {&T::call}},
        {"CALL_FUNCTION_EX", {&T::call_unpacked}},
        {"JUMP_BACKWARD", as(Op::Jump)},
        {"JUMP_BACKWARD_NO_INTERRUPT", as(Op::Jump)},
        {"POP_JUMP_BACKWARD_IF_TRUE", as(Op::JumpIfTrue)},
        {"POP_JUMP_BACKWARD_IF_FALSE", as(Op::JumpIfFalse)},
        {"POP_JUMP_BACKWARD_IF_NONE", as(Op::JumpIfNone)},
        {"POP_JUMP_BACKWARD_IF_NOT_NONE", as(Op::JumpIfNotNone)},
        {"FOR_ITER", {&T::for_iter}},
        {"YIELD_VALUE", {&T::without_arg, static_cast<int>(Op::Yield)}},
        {"SEND", {&T::send}},
        {"WITH_EXCEPT_START", {&T::with_except_start}},
    };
    std::array<Rule, 256> all{};
    for (const auto& [name, rule] : rows) {
      if (const Opcode* opcode = opcode_named(name)) all[opcode->number] = rule;
    }
    return all;
  }();
  return by_number;
}

std::vector<bool> find_reachable(const std::vector<Instruction>& instructions) {
  std::vector<bool> reachable(instructions.size());
  std::vector<int> pending{0};
  while (!pending.empty()) {
    int index = pending.back();
    pending.pop_back();
    for (; !reachable.at(index); ++index) {
      reachable[index] = true;
      const Instruction& instruction = instructions[index];
      if (instruction.target >= 0) pending.push_back(instruction.target);
      if (instruction.handler.exists()) pending.push_back(instruction.handler.target);
      if (!op_falls_through(instruction.op)) break;
    }
  }
  return reachable;
}

// Besides dead code, this drops what is left of the real instructions that ForIter and YieldFrom stand for.
void drop_unreachable(std::vector<Instruction>& instructions) {
  const std::vector<bool> reachable = find_reachable(instructions);
  std::vector<int> new_index(instructions.size());
  int count = 0;
  for (std::size_t index = 0; index < instructions.size(); ++index) {
    new_index[index] = count;
    if (reachable[index]) instructions[count++] = instructions[index];
  }
  instructions.resize(count);
  for (Instruction& instruction : instructions) {
    if (instruction.target >= 0) instruction.target = new_index[instruction.target];
    if (instruction.handler.exists()) instruction.handler.target = new_index[instruction.handler.target];
  }
}

}  // namespace

std::vector<Instruction> translate(PyCodeObject* code, std::span<const RawInstruction> raw) {
  std::vector<Instruction> instructions = Translator(code, raw).run();
  drop_unreachable(instructions);
  return instructions;
}

}  // namespace torchtrace
