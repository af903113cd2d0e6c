#include "ir/verifier.h"

#include <algorithm>
#include <stdexcept>

#include "ops/cached_cast.h"

namespace torchtrace::ir {
namespace {

class Verifier {
 public:
  explicit Verifier(const Function& function) : function_(function), is_defined_(function.values.size()) {}

  void run() {
    for (const ValueId id : function_.inputs) define(id);
    for (const Instruction& instruction : function_.instructions) {
      for_each_need(instruction, [&](ValueId id) { use(id); });
      for (const ValueId id : instruction.results) {
        if (id != -1) define(id);
      }
      check_kind(instruction);
      ++position_;
    }
    for (const ValueId id : function_.outputs) use(id);
  }

 private:
  using Kind = Instruction::Kind;
  using Form = OperatorFacts::Form;

  void require(bool condition, const char* rule) const {
    if (!condition)
      throw std::logic_error("instruction " + std::to_string(position_) + " of the IR: " + rule);
  }

  bool exists(ValueId id) const {
    return id >= 0 && id < std::ssize(is_defined_) && function_.values[id].meta;
  }
  void use(ValueId id) const {
    require(exists(id) && is_defined_[id], "a value is used before it is defined");
  }
  void define(ValueId id) {
    require(exists(id) && !is_defined_[id], "a value is defined twice");
    is_defined_[id] = true;
  }

  void check_kind(const Instruction& instruction) {
    const bool takes_call = instruction.calls_operator();
    require(takes_call == (instruction.call != nullptr), "it has a call only if it calls an operator");
    if (takes_call) check_call(instruction);
    require((instruction.kind == Kind::Record) == (instruction.segment != nullptr),
            "only a record has a segment");
    if (instruction.kind == Kind::Size || instruction.kind == Kind::Retype)
      require(instruction.results.size() == 1 && instruction.results[0] >= 0, "it has one result");
    if (instruction.kind == Kind::Size)
      require(function_.values[instruction.results[0]].size.has_value(), "its result is a size");
    if (instruction.kind == Kind::Retype) require(instruction.operands.size() == 1, "it has one operand");

    require(!instruction.is_in_stretch() || is_checked_, "an exit comes between a real call and a stretch");
    const bool is_real_call = instruction.kind == Kind::Eager && instruction.call->facts->name != kCachedCast;
    if (is_real_call || instruction.kind == Kind::Python) is_checked_ = false;
    if (instruction.kind == Kind::Exit) is_checked_ = true;
  }

  void check_call(const Instruction& instruction) const {
    const Call& call = *instruction.call;
    std::size_t taken = 0;
    for (const Parameter& parameter : call.parameters) taken += parameter.operand_count();
    require(taken == instruction.operands.size(), "its call takes each of its operands");
    if (instruction.kind == Kind::Eager) return;

    const bool starts_with_tensor = !call.parameters.empty() &&
                                    call.parameters[0].kind == Parameter::Kind::Operand &&
                                    !function_.values[instruction.operands[0]].is_number;
    if (instruction.kind == Kind::Store) {
      require(call.facts->form == Form::InPlace && starts_with_tensor, "a store writes to its first operand");
    } else {
      require(call.facts->written.empty(), "only a store writes");
    }
    if (instruction.kind == Kind::View)
      require(call.facts->form == Form::View && starts_with_tensor, "a view calls a view operator");
    for (const ValueId id : instruction.results) {
      const ValueId base = instruction.kind == Kind::View ? instruction.operands[0] : -1;
      require(id < 0 || function_.values[id].base == base,
              "only a view shares memory, with its first operand");
    }
  }

  const Function& function_;
  std::vector<bool> is_defined_;
  int position_ = 0;
  bool is_checked_ = true;
};

}  // namespace

void verify(const Function& function) { Verifier(function).run(); }

}  // namespace torchtrace::ir
