#include "bytecode/verify.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "bytecode/code.h"
#include "bytecode/ops.h"

namespace torchtrace {
namespace {

constexpr SlotKinds kObjectOrNull = kObjectSlot | kNullSlot;
constexpr SlotKinds kAnySlot = kObjectOrNull | kLastiSlot;

// What the variables that TakeLocal moves to the stack may hold. No other variable can put a null there.
using LocalKinds = std::vector<SlotKinds>;

bool can_fail(Op op) {
  switch (op) {
    case Op::Nop:
    case Op::PopTop:
    case Op::PushNull:
    case Op::Copy:
    case Op::Swap:
    case Op::LoadConst:
    case Op::TakeLocal:
    case Op::StoreLocal:
    case Op::Jump:
    case Op::Return:
    case Op::PushExcInfo:
    case Op::PopExcept: return false;
    default: return true;
  }
}

// Adds the possibilities of `other` to `kinds`, and tells whether any was new.
bool widen(LocalKinds& kinds, const LocalKinds& other) {
  bool widened = false;
  for (std::size_t slot = 0; slot < kinds.size(); ++slot) {
    widened |= (other[slot] & ~kinds[slot]) != 0;
    kinds[slot] |= other[slot];
  }
  return widened;
}

class Verifier {
 public:
  explicit Verifier(std::span<const Instruction> instructions)
      : instructions_(instructions), stacks_(instructions.size()), locals_(instructions.size()) {
    for (const Instruction& instruction : instructions) {
      if (instruction.op == Op::TakeLocal) followed_.emplace(instruction.arg, followed_.size());
    }
  }

  std::vector<std::optional<StackKinds>> run(const StackKinds& initial) && {
    if (instructions_.empty()) throw std::logic_error("invalid bytecode: there are no instructions");
    reach(0, initial, LocalKinds(followed_.size(), kObjectOrNull));
    while (!pending_.empty()) {
      index_ = pending_.back();
      pending_.pop_back();
      stack_ = *stacks_[index_];
      step(instructions_[index_]);
    }
    return std::move(stacks_);
  }

 private:
  [[noreturn]] void fail(const std::string& problem) const {
    const Instruction& instruction = instructions_[index_];
    throw std::logic_error("invalid bytecode: " + std::string(op_name(instruction.op)) + " " +
                           std::to_string(instruction.arg) + " (instruction " + std::to_string(index_) +
                           ", line " + std::to_string(instruction.position.line) + ", stack depth " +
                           std::to_string(stack_.size()) + ") " + problem);
  }

  void reach(int index, const StackKinds& stack, const LocalKinds& locals) {
    if (index >= std::ssize(stacks_)) fail("runs off the end of the code");
    std::optional<StackKinds>& known = stacks_[index];
    if (!known) {
      known = stack;
      locals_[index] = locals;
      pending_.push_back(index);
      return;
    }
    if (known->size() != stack.size()) {
      fail("leads to instruction " + std::to_string(index) + " with depth " + std::to_string(stack.size()) +
           ", but another path has " + std::to_string(known->size()));
    }
    const bool stack_widened = known->widen(stack);
    if (widen(locals_[index], locals) || stack_widened) pending_.push_back(index);
  }

  // The slot that is `depth` from the top, where 1 is the top.
  SlotKinds expect(int depth, SlotKinds allowed = kObjectSlot) {
    if (depth < 1 || depth > stack_.size()) fail("reaches outside the stack");
    const SlotKinds slot = stack_.peek(depth);
    if ((slot & ~allowed) != 0) {
      const char* found = (slot & ~allowed & kNullSlot) != 0 ? "a null" : "no null";
      fail(std::string("may find ") + ((slot & ~allowed & kLastiSlot) != 0 ? "a lasti" : found) +
           " in item " + std::to_string(depth));
    }
    return slot;
  }

  void expect_objects(int first, int last) {
    for (int depth = first; depth <= last; ++depth) expect(depth);
  }

  void expect_call_slots(int above, SlotKinds beside_callee) {
    expect(above + (kNullAboveCallee ? 2 : 1));
    expect(above + (kNullAboveCallee ? 1 : 2), beside_callee);
  }

  void check_operands(const Instruction& instruction, int pops) {
    const int arg = instruction.arg;
    switch (instruction.op) {
      case Op::PopTop: expect(1, kAnySlot); return;
      case Op::StoreLocal: expect(1, kObjectOrNull); return;
      case Op::Call:
        expect_objects(1, arg);
        expect_call_slots(arg, kObjectOrNull);
        return;
      case Op::CallUnpacked:
        if (arg == 1) expect(1, kAlwaysKeywordsSlot ? kObjectOrNull : kObjectSlot);
        expect(arg + 1);
        expect_call_slots(arg + 1, kNullSlot);
        return;
      case Op::Copy:
        if (expect(arg, kAnySlot) != kNullSlot) expect(arg);
        break;
      case Op::ListAppend:
      case Op::ListExtend:
      case Op::SetAdd:
      case Op::SetUpdate:
      case Op::DictAdd:
      case Op::DictUpdate: expect(pops + arg); break;
      case Op::DictMerge:
        expect(pops + arg);
        expect(pops + arg + (kNullAboveCallee ? 3 : 2));  // its error message names the callee
        break;
      case Op::WithExceptStart:
        expect(1);
        expect(kExitDepth);
        break;
      case Op::Return:
        if (stack_.size() > 1) fail("leaves items on the stack");
        break;
      default: break;
    }
    expect_objects(1, pops);
  }

  void reach_handler(const Instruction& instruction, int pops) {
    const Handler& handler = instruction.handler;
    if (!handler.exists()) return;
    if (can_fail(instruction.op) && handler.depth > stack_.size() - pops) {
      fail("may fail with less on the stack than its handler's depth, " + std::to_string(handler.depth));
    }
    if (!is_handled(instruction, stack_)) return;
    StackKinds stack = stack_;
    stack.resize(handler.depth);
    if (handler.pushes_lasti) stack.push(kLastiSlot);
    stack.push(kObjectSlot);
    reach(handler.target, stack, locals_[index_]);
  }

  StackKinds stack_after(const Instruction& instruction, bool jumps) {
    const auto [pops, pushes] = stack_use(instruction, jumps);
    StackKinds stack = stack_;
    stack.resize(stack.size() - pops);
    stack.resize(stack.size() + pushes);
    switch (instruction.op) {
      case Op::PushNull: stack.set(1, kNullSlot); break;
      case Op::TakeLocal: stack.set(1, locals_[index_][followed_.at(instruction.arg)]); break;
      case Op::Copy: stack.set(1, expect(instruction.arg, kAnySlot)); break;
      case Op::Swap:
        stack.set(1, expect(instruction.arg, kAnySlot));
        stack.set(instruction.arg, stack_.peek());
        break;
      default: break;
    }
    return stack;
  }

  LocalKinds locals_after(const Instruction& instruction) const {
    LocalKinds locals = locals_[index_];
    const auto entry = followed_.find(instruction.arg);
    if (entry == followed_.end()) return locals;
    SlotKinds& local = locals[entry->second];
    if (instruction.op == Op::StoreLocal) local = stack_.peek();
    if (instruction.op == Op::MakeCell) local = kObjectSlot;
    if (instruction.op == Op::TakeLocal || instruction.op == Op::DeleteLocal) local = kObjectOrNull;
    return locals;
  }

  void step(const Instruction& instruction) {
    const int pops = stack_use(instruction, false).pops;
    check_operands(instruction, pops);
    reach_handler(instruction, pops);
    const LocalKinds locals = locals_after(instruction);
    if (instruction.target >= 0) reach(instruction.target, stack_after(instruction, true), locals);
    if (op_falls_through(instruction.op)) reach(index_ + 1, stack_after(instruction, false), locals);
  }

  std::span<const Instruction> instructions_;
  std::vector<std::optional<StackKinds>> stacks_;
  std::vector<LocalKinds> locals_;
  std::unordered_map<int, std::size_t> followed_;  // where LocalKinds has each variable
  std::vector<int> pending_;
  int index_ = 0;
  StackKinds stack_;  // before the instruction at index_
};

}  // namespace

SlotKinds StackKinds::peek(int depth) const {
  const auto found = std::ranges::find(unusual_, size_ - depth, &Slot::position);
  return found != unusual_.end() ? found->kinds : kObjectSlot;
}

void StackKinds::set(int depth, SlotKinds kinds) {
  std::erase_if(unusual_, [&](const Slot& slot) { return slot.position == size_ - depth; });
  if (kinds != kObjectSlot) unusual_.push_back({size_ - depth, kinds});
}

void StackKinds::resize(int size) {
  size_ = size;
  std::erase_if(unusual_, [&](const Slot& slot) { return slot.position >= size; });
}

void StackKinds::push(SlotKinds kinds) {
  ++size_;
  set(1, kinds);
}

bool StackKinds::widen(const StackKinds& other) {
  std::vector<Slot> slots = unusual_;
  slots.insert(slots.end(), other.unusual_.begin(), other.unusual_.end());
  bool widened = false;
  for (const Slot& slot : slots) {
    const int depth = size_ - slot.position;
    widened |= (other.peek(depth) & ~peek(depth)) != 0;
    set(depth, peek(depth) | other.peek(depth));
  }
  return widened;
}

std::vector<std::optional<StackKinds>> verify_stacks(std::span<const Instruction> instructions,
                                                     const StackKinds& initial) {
  return Verifier(instructions).run(initial);
}

}  // namespace torchtrace
