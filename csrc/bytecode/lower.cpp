#include "bytecode/lower.h"

#include <stdexcept>
#include <string>
#include <unordered_map>

#include "bytecode/code.h"
#include "bytecode/ops.h"
#include "bytecode/subscript_caller.h"
#include "bytecode/verify.h"

namespace torchtrace {
namespace {

// A list of objects in which each, by identity, is entered once.
class Pool {
 public:
  explicit Pool(PyObject* initial) : list_(steal_or_throw(PySequence_List(initial))) {
    int index = 0;
    for (PyObject* object : tuple_items(initial)) indices_.emplace(object, index++);
  }

  int index_of(PyObject* object) {
    const auto [entry, is_new] = indices_.emplace(object, PyList_GET_SIZE(list_.get()));
    if (is_new) check(PyList_Append(list_, object));
    return entry->second;
  }

  const Ref& list() const { return list_; }

 private:
  Ref list_;
  std::unordered_map<PyObject*, int> indices_;
};

// Called as (method) or (self, method): makes one object of the two that LOAD_SPECIAL leaves.
PyObject* bind_special(PyObject* /*module*/, PyObject* args) {
  const std::span<PyObject* const> items = tuple_items(args);
  if (items.size() == 2) {
    const descrgetfunc bind = Py_TYPE(items[1])->tp_descr_get;
    if (bind != nullptr) return bind(items[1], items[0], as_object(Py_TYPE(items[0])));
  }
  return Py_XNewRef(PyTuple_GetItem(args, 0));
}

PyObject* special_binder() {
  static PyMethodDef definition = {"bind_special", bind_special, METH_VARARGS};
  static PyObject* const function = steal_or_throw(PyCFunction_New(&definition, nullptr)).release();
  return function;
}

// The outcomes for which each of Py_LT ... Py_GE holds, which COMPARE_OP's specializations go by.
constexpr int kUnordered = 1;
constexpr int kLess = 2;
constexpr int kGreater = 4;
constexpr int kEqual = 8;
constexpr int kOutcomes[] = {
    kLess, kLess | kEqual, kEqual, kUnordered | kLess | kGreater, kGreater, kGreater | kEqual,
};

class Lowerer {
 public:
  Lowerer(PyCodeObject* original, int added_count, std::span<const Instruction> instructions)
      : original_(original),
        added_count_(added_count),
        ops_(instructions),
        stacks_(verify_stacks(instructions, StackKinds(1))),
        labels_(instructions.size()),
        constants_(make_tuple({none()})),  // a string in first place would become the docstring
        names_(original->co_names) {}      // copies of Untraceable keep their indices

  LoweredCode run() && {
    write_prologue();
    for (; index_ < std::ssize(ops_); ++index_) {
      const std::optional<StackKinds>& stack = stacks_[index_];
      if (!stack) continue;
      const Instruction& instruction = ops_[index_];
      position_ = instruction.position;
      handler_ = is_handled(instruction, *stack) ? instruction.handler : Handler{};
      // CPython sometimes takes the handler of the code unit before an instruction: until 3.12 for a signal
      // on a backward jump to it, from 3.13 on for an exception out of a Python function that it calls.
      if (handler_ != raw_.back().handler) add("NOP"_op);
      bind(index_);
      write(instruction, *stack);
    }
    for (RawInstruction& raw : raw_) {
      if (raw.target >= 0) raw.target = labels_[raw.target];
      if (raw.handler.exists()) raw.handler.target = labels_[raw.handler.target];
    }
    return {std::move(raw_), constants_.list(), names_.list()};
  }

 private:
  [[noreturn]] void fail(const std::string& problem) const {
    throw std::logic_error("invalid bytecode: " + std::string(op_name(ops_[index_].op)) + " (instruction " +
                           std::to_string(index_) + ") " + problem);
  }

  // Each Op's index is also its label.
  int new_label() {
    labels_.push_back(-1);
    return static_cast<int>(labels_.size()) - 1;
  }
  void bind(int label) { labels_[label] = static_cast<int>(raw_.size()); }

  void add(const Opcode* opcode, int arg = 0) {
    if (opcode == nullptr) fail("does not exist in this Python");
    raw_.push_back({.opcode = opcode, .arg = arg, .position = position_, .handler = handler_});
  }

  void add_jump(const Opcode* opcode, int label) {
    add(opcode);
    raw_.back().target = label;
  }

  void add_if_known(const Opcode* opcode) {
    if (opcode != nullptr) add(opcode);
  }

  int constant(PyObject* object) {
    if (object == nullptr) fail("has no object");
    return constants_.index_of(object);
  }

  int name(PyObject* object) {
    if (object == nullptr || !PyUnicode_CheckExact(object)) fail("has no name");
    return names_.index_of(object);
  }

  // CPython wants plain variables first, then cells, then free variables, so the added ones go in the middle.
  int slot(int local) const {
    const int original_count = original_->co_nlocalsplus;
    if (local < 0 || local >= original_count + added_count_) fail("names no local variable");
    if (local >= original_count) return original_->co_nlocals + local - original_count;
    return local < original_->co_nlocals ? local : local + added_count_;
  }
  int scratch_slot() const { return slot(original_->co_nlocalsplus); }

  bool is_free(int local) const {
    return local < original_->co_nlocalsplus && local >= original_->co_nlocalsplus - original_->co_nfreevars;
  }

  bool is_cell(int local) const {
    constexpr int kCellKind = 0x40;
    return local < original_->co_nlocalsplus &&
           (PyBytes_AS_STRING(original_->co_localspluskinds)[local] & kCellKind) != 0;
  }

  // Nothing sees a frame before its RESUME.
  void write_prologue() {
    // The argument arrives in the first slot, which super() needs for `self`.
    add("LOAD_FAST"_op, 0);
    add("DELETE_FAST"_op, 0);

    // Whatever reads f_locals takes for granted that a free variable's slot holds a cell.
    for (int local = 0; local < original_->co_nlocalsplus; ++local) {
      if (is_free(local)) add("MAKE_CELL"_op, slot(local));
    }

    // Until 3.12, it looks inside any other cell only if a MAKE_CELL stands earlier in the code, run or not.
    if (original_->co_ncellvars > 0) {
      const int resume = new_label();
      add_jump("JUMP_FORWARD"_op, resume);
      for (int local = 0; local < original_->co_nlocalsplus; ++local) {
        if (is_cell(local)) add("MAKE_CELL"_op, slot(local));
      }
      bind(resume);
    }

    position_ = {original_->co_firstlineno, original_->co_firstlineno, 0, 0};
    add("RESUME"_op, 0);
  }

  void write(const Instruction& instruction, const StackKinds& stack) {
    const int arg = instruction.arg;
    PyObject* object = instruction.object;
    switch (instruction.op) {
      case Op::PopTop: return write_pop(stack.peek());
      case Op::Copy: return stack.peek(arg) == kNullSlot ? add("PUSH_NULL"_op) : add("COPY"_op, arg);
      case Op::Swap: return arg == 1 ? add("NOP"_op) : add("SWAP"_op, arg);
      case Op::LoadLocal: return write_load_local(arg);
      case Op::StoreLocal:
        if (is_free(arg) && stack.peek() != kObjectSlot) fail("may store a null in a free variable's slot");
        return write_twin(instruction);
      case Op::TakeLocal:
      case Op::DeleteLocal: return is_free(arg) ? write_unbind_free(instruction) : write_twin(instruction);
      case Op::LoadDeref:
      case Op::StoreDeref:
      case Op::DeleteDeref: return write_deref(instruction);
      case Op::LoadGlobal: return add("LOAD_GLOBAL"_op, name(object) << 1);
      case Op::LoadAttr: return add("LOAD_ATTR"_op, name(object) << (kLoadAttrHasMethodBit ? 1 : 0));
      case Op::LoadSuperAttr: return add("LOAD_SUPER_ATTR"_op, name(object) << 2 | arg << 1);
      case Op::LoadSpecial: return write_load_special(object);
      case Op::GetItem: return write_either("BINARY_SUBSCR"_op, "BINARY_OP"_op, kSubscript);
      case Op::Unary: return write_unary(static_cast<UnaryOperator>(arg));
      case Op::Binary:
        if (arg >= 2 * kInPlace) fail("has no such operator");
        return write_twin(instruction);
      case Op::Compare:
        if (arg > Py_GE) fail("has no such operator");
        return add("COMPARE_OP"_op, kCompareShift == 0 ? arg : arg << kCompareShift | kOutcomes[arg]);
      case Op::ListToTuple:
        return write_either("LIST_TO_TUPLE"_op, "CALL_INTRINSIC_1"_op, kIntrinsicListToTuple);
      case Op::Convert: return write_convert(static_cast<char>(arg));
      case Op::Format:
        return write_either(arg == 1 ? "FORMAT_WITH_SPEC"_op : "FORMAT_SIMPLE"_op, "FORMAT_VALUE"_op,
                            arg * kFormatHasSpec);
      case Op::Call: return write_call(arg, object);
      case Op::CallUnpacked:
        if (kAlwaysKeywordsSlot && arg == 0) add("PUSH_NULL"_op);
        return add("CALL_FUNCTION_EX"_op, kAlwaysKeywordsSlot ? 0 : arg);
      case Op::MakeFunction: return write_make_function(arg);
      case Op::Jump: return write_jump(instruction.target);
      case Op::JumpIfTrue:
      case Op::JumpIfFalse: add_if_known("TO_BOOL"_op); return write_branch(instruction);
      case Op::JumpIfNone:
      case Op::JumpIfNotNone:
      case Op::JumpIfTrueOrPop:
      case Op::JumpIfFalseOrPop:
      case Op::ForIter: return write_branch(instruction);
      case Op::Reraise: return write_reraise(arg, stack);
      case Op::StartGenerator:
      case Op::Yield:
      case Op::GetYieldFromIter:
      case Op::YieldFrom:
      case Op::StopIterationToError: fail("belongs in a generator");
      case Op::Untraceable: return write_untraceable(opcode_numbered(instruction.opcode), arg);
      default: return write_twin(instruction);
    }
  }

  void write_twin(const Instruction& instruction) {
    const Opcode* opcode = twin_of(instruction.op);
    switch (opcode == nullptr ? OperandKind::None : opcode->operand) {
      case OperandKind::Constant: return add(opcode, constant(instruction.object));
      case OperandKind::Name: return add(opcode, name(instruction.object));
      case OperandKind::Local: return add(opcode, slot(instruction.arg));
      case OperandKind::Number: return add(opcode, instruction.arg);
      default: return add(opcode);
    }
  }

  void write_untraceable(const Opcode& opcode, int arg) {
    if (opcode.number == 0 || opcode.is_jump()) fail("can't be written");
    add(&opcode, opcode.operand == OperandKind::Local ? slot(arg) : arg);
  }

  // For what is an opcode of its own in some Pythons and a case of a general one in the others.
  void write_either(const Opcode* dedicated, const Opcode* general, int arg) {
    if (dedicated != nullptr) return add(dedicated);
    add(general, arg);
  }

  // POP_TOP crashes on a null, but a variable can take one.
  void write_pop(SlotKinds top) {
    if ((top & kNullSlot) == 0) return add("POP_TOP"_op);
    add("STORE_FAST"_op, scratch_slot());
    if (top == kNullSlot) return;
    add("PUSH_NULL"_op);
    add("STORE_FAST"_op, scratch_slot());
  }

  // What the compiler proved about bound variables no longer holds when the body is entered in the middle.
  void write_load_local(int local) {
    add("LOAD_FAST_CHECK"_op != nullptr ? "LOAD_FAST_CHECK"_op : "LOAD_FAST"_op, slot(local));
  }

  void write_deref(const Instruction& instruction) {
    if (!is_free(instruction.arg)) {
      write_load_local(instruction.arg);  // raises if the cell was never stored
      if (!is_cell(instruction.arg)) fail("names no cell");
      add("POP_TOP"_op);
    }
    write_twin(instruction);
  }

  // The slot must always hold a cell, so it gets an empty one.
  void write_unbind_free(const Instruction& instruction) {
    if (instruction.op == Op::TakeLocal) write_load_local(instruction.arg);
    add("LOAD_CONST"_op, constant(as_object(&PyCell_Type)));
    add("PUSH_NULL"_op);
    if (!kNullAboveCallee) add("SWAP"_op, 2);
    write_call(0, nullptr);
    add("STORE_FAST"_op, slot(instruction.arg));
  }

  void write_load_special(PyObject* method_name) {
    if (method_name == nullptr || "LOAD_SPECIAL"_op == nullptr) fail("can't be written");
    const Py_ssize_t which =
        check(PySequence_Index(imported("opcode", "_special_method_names"), method_name));
    add("LOAD_SPECIAL"_op, static_cast<int>(which));   // method, self or null
    add("LOAD_CONST"_op, constant(special_binder()));  // method, self or null, binder
    add("SWAP"_op, 3);
    write_call(1, nullptr);
  }

  void write_unary(UnaryOperator which) {
    switch (which) {
      case UnaryOperator::Negative: return add("UNARY_NEGATIVE"_op);
      case UnaryOperator::Positive:
        return write_either("UNARY_POSITIVE"_op, "CALL_INTRINSIC_1"_op, kIntrinsicPositive);
      case UnaryOperator::Invert: return add("UNARY_INVERT"_op);
      case UnaryOperator::Not: add_if_known("TO_BOOL"_op); return add("UNARY_NOT"_op);
      case UnaryOperator::ToBool:
        if ("TO_BOOL"_op != nullptr) return add("TO_BOOL"_op);
        add("UNARY_NOT"_op);
        return add("UNARY_NOT"_op);
    }
    fail("has no such operator");
  }

  void write_convert(char letter) {
    const std::size_t which = kConversions.find(letter, 1);
    if (which == std::string_view::npos) fail("has no such conversion");
    add("CONVERT_VALUE"_op != nullptr ? "CONVERT_VALUE"_op : "FORMAT_VALUE"_op, static_cast<int>(which));
  }

  void write_call(int count, PyObject* keywords) {
    if (keywords != nullptr) {
      const auto is_name = [](PyObject* keyword) { return PyUnicode_Check(keyword); };
      if (!PyTuple_CheckExact(keywords) || PyTuple_GET_SIZE(keywords) > count ||
          !std::ranges::all_of(tuple_items(keywords), is_name)) {
        fail("has keywords that don't name its last arguments");
      }
    }
    if (ops_[index_].keeps_gil) return write_call_by_subscript(count, keywords);
    if (keywords != nullptr && PyTuple_GET_SIZE(keywords) > 0) {
      if ("CALL_KW"_op != nullptr) {
        add("LOAD_CONST"_op, constant(keywords));
        return add("CALL_KW"_op, count);
      }
      add("KW_NAMES"_op, constant(keywords));
    }
    // PRECALL only speeds a call up. Once specialized it skips a CALL of fixed length, without EXTENDED_ARG.
    if ("PRECALL"_op != nullptr && count <= 0xFF) add("PRECALL"_op, count);
    add("CALL"_op, count);
  }

  // One of the two slots under the arguments must be null, as prepare_call makes it.
  void write_call_by_subscript(int count, PyObject* keywords) {
    add("BUILD_TUPLE"_op, count);
    if (!kNullAboveCallee) add("SWAP"_op, 2);
    add("SWAP"_op, kNullAboveCallee ? 2 : 3);  // callee, arguments, null
    write_pop(kNullSlot);
    add("LOAD_CONST"_op, constant(keywords != nullptr ? keywords : Py_None));
    add("BUILD_TUPLE"_op, 3);
    add("LOAD_CONST"_op, constant(subscript_caller()));
    add("SWAP"_op, 2);
    write_either("BINARY_SUBSCR"_op, "BINARY_OP"_op, kSubscript);
  }

  void write_make_function(int parts) {
    if ("SET_FUNCTION_ATTRIBUTE"_op == nullptr) return add("MAKE_FUNCTION"_op, parts);
    add("MAKE_FUNCTION"_op);
    for (int part = kAnnotate; part > 0; part >>= 1) {
      if ((parts & part) != 0) add("SET_FUNCTION_ATTRIBUTE"_op, part);
    }
  }

  void write_jump(int target) { add_jump(target > index_ ? "JUMP_FORWARD"_op : "JUMP_BACKWARD"_op, target); }

  // Real branches only go forward, and FOR_ITER only to its clean-up. The rest go by way of a plain jump.
  void write_branch(const Instruction& instruction) {
    const bool is_loop = instruction.op == Op::ForIter;
    const bool needs_cleanup = is_loop && kLoopCleanupLength > 0;
    const bool is_direct = instruction.target > index_ && !needs_cleanup;
    const int taken = is_direct ? instruction.target : new_label();
    add_jump(twin_of(instruction.op), taken);
    if (!is_loop) add_if_known("NOT_TAKEN"_op);
    if (is_direct) return;

    add_jump("JUMP_FORWARD"_op, index_ + 1);
    bind(taken);
    if (needs_cleanup) add("END_FOR"_op);
    if (needs_cleanup && kLoopCleanupLength == 2) write_either("POP_ITER"_op, "POP_TOP"_op, 0);
    write_jump(instruction.target);
  }

  // RERAISE can set f_lasti back to where the exception came from, if that was in this very code.
  void write_reraise(int lasti_depth, const StackKinds& stack) {
    const bool has_lasti = lasti_depth < stack.size() && stack.peek(lasti_depth + 1) == kLastiSlot;
    add("RERAISE"_op, has_lasti ? lasti_depth : 0);
  }

  PyCodeObject* original_;
  int added_count_;
  std::span<const Instruction> ops_;
  std::vector<std::optional<StackKinds>> stacks_;
  std::vector<int> labels_;  // where each is bound in raw_
  Pool constants_;
  Pool names_;
  std::vector<RawInstruction> raw_;
  int index_ = 0;
  Position position_;
  Handler handler_;
};

}  // namespace

LoweredCode lower(PyCodeObject* original, int added_count, std::span<const Instruction> instructions) {
  return Lowerer(original, added_count, instructions).run();
}

}  // namespace torchtrace
