#include <algorithm>
#include <charconv>
#include <sstream>

#include "ir/text.h"
#include "torch/layout.h"

namespace torchtrace::ir {
namespace {

template <typename Items, typename Spell>
std::string joined(const Items& items, Spell spell) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + spell(item);
  return text;
}

std::string list_text(const Sizes& sizes) {
  return "[" + joined(sizes, [](const Size& size) { return torchtrace::to_string(size); }) + "]";
}

std::string float_text(double number) {
  char digits[32];
  const std::string text(digits, std::to_chars(digits, std::end(digits), number).ptr);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string constant_text(const c10::IValue& value) {
  if (value.isDouble()) return float_text(value.toDouble());
  if (value.isList()) return "[" + joined(value.toListRef(), constant_text) + "]";
  if (value.isDevice()) return "\"" + value.toDevice().str() + "\"";
  if (value.isString()) return "\"" + value.toStringRef() + "\"";
  if (value.isTensor() && !value.toTensor().defined()) return "None";
  if (value.isTensor() && is_wrapped_number(value.toTensor())) return constant_text(value.toTensor().item());
  if (value.isTensor() || value.isGenerator()) return "<" + value.tagKind() + ">";
  std::ostringstream text;
  text << value;
  return text.str();
}

std::string type_text(const Value& value) {
  const TensorMeta& meta = *value.meta;
  std::string text = dtype_name(meta);
  if (value.is_number) return value.size ? text + " is " + torchtrace::to_string(*value.size) : text;
  text += list_text(meta.all_sizes());
  if (meta.all_strides() != contiguous_strides(meta.all_sizes()))
    text += " strides " + list_text(meta.all_strides());
  if (device_name(meta) != "cpu") text += " on \"" + device_name(meta) + "\"";
  for (const Flag& flag : kFlags) {
    if (meta.*flag.member == flag.value) text.append(" ").append(flag.name);
  }
  return value.offset == 0 ? text : text + " at " + torchtrace::to_string(value.offset);
}

using SpellOperand = c10::function_ref<std::string(const Parameter&)>;

std::string argument_text(const Parameter& parameter, SpellOperand operand) {
  switch (parameter.kind) {
    case Parameter::Kind::Operand:
    case Parameter::Kind::WrappedNumber: return operand(parameter);
    case Parameter::Kind::Size: return torchtrace::to_string(parameter.size);
    case Parameter::Kind::List:
      return "[" +
             joined(parameter.items, [&](const Parameter& item) { return argument_text(item, operand); }) +
             "]";
    default: return constant_text(parameter.constant);
  }
}

std::string call_text(const Call& call, SpellOperand operand) {
  return c10::toString(call.op.operator_name()) + " " +
         joined(call.parameters, [&](const Parameter& each) { return argument_text(each, operand); });
}

class Printer {
 public:
  explicit Printer(const Function& function) : function_(function), numbers_(function.values.size(), -1) {}

  std::string print() {
    Sizes symbols = function_.symbols;
    std::erase_if(symbols, [](const Size& symbol) { return symbol.is_constant(); });
    const auto with_hint = [](const Size& symbol) {
      return torchtrace::to_string(symbol) + " = " + std::to_string(symbol.hint());
    };
    std::string text = symbols.empty() ? "" : "symbols " + joined(symbols, with_hint) + "\n";
    for (const ValueId id : function_.inputs) text += definition(id) + " = input\n";
    for (const Instruction& instruction : function_.instructions) text += statement(instruction) + "\n";
    return text + "return" + names(function_.outputs) + "\n";
  }

 private:
  std::string name(ValueId id) const { return "%" + std::to_string(numbers_.at(id)); }

  std::string names(std::span<const ValueId> ids) const {
    return (ids.empty() ? "" : " ") + joined(ids, [&](ValueId id) { return name(id); });
  }

  std::string definition(ValueId id) {
    if (id < 0) return "_";
    numbers_.at(id) = count_++;
    return name(id) + ": " + type_text(function_.values[id]);
  }

  std::string statement(const Instruction& instruction) {
    using Kind = Instruction::Kind;
    std::string text = instruction.has_effect ? " effect" : "";
    if (instruction.kind != Kind::Compute)
      text.append(" ").append(kKeywords[static_cast<int>(instruction.kind)]);
    if (instruction.kind == Kind::Python || instruction.kind == Kind::Exit)
      text += " " + std::to_string(instruction.node);
    if (instruction.call) {
      const ValueId* next = instruction.operands.data();
      text += " " + call_text(*instruction.call, [&](const Parameter& /*operand*/) { return name(*next++); });
    } else {
      text += names(instruction.operands) +
              (instruction.checked.empty() ? "" : " checking" + names(instruction.checked));
    }
    if (std::ranges::all_of(instruction.results, [](ValueId id) { return id < 0; })) return text.substr(1);
    return joined(instruction.results, [&](ValueId id) { return definition(id); }) + " =" + text;
  }

  const Function& function_;
  std::vector<int> numbers_;
  int count_ = 0;
};

}  // namespace

std::string to_string(const Call& call) {
  return call_text(call, [](const Parameter& operand) -> std::string {
    return operand.kind == Parameter::Kind::WrappedNumber ? "tensor(_)" : "_";
  });
}

std::string to_string(const Function& function) { return Printer(function).print(); }

}  // namespace torchtrace::ir
