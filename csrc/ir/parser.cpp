#include <algorithm>
#include <cctype>
#include <map>

#include "ir/text.h"
#include "sizes/conditions.h"
#include "torch/layout.h"

namespace torchtrace::ir {
namespace {

// Of a word, a number, a quoted string or `//`.
std::size_t token_length(std::string_view rest) {
  if (rest.starts_with('"'))
    return rest.find('"', 1) == std::string_view::npos ? std::string_view::npos : rest.find('"', 1) + 1;
  if (rest.starts_with("//")) return 2;
  const bool is_number = !rest.empty() && std::isdigit(static_cast<unsigned char>(rest[0])) != 0;
  std::size_t length = 0;
  for (; length < rest.size(); ++length) {
    const auto letter = static_cast<unsigned char>(rest[length]);
    if (!is_number && length > 0 && rest.substr(length, 2) == "::") {
      ++length;
    } else if (std::isalnum(letter) == 0 && letter != '_' && letter != '.' &&
               !(is_number && rest[length - 1] == 'e' && (letter == '-' || letter == '+'))) {
      break;
    }
  }
  return length;
}

class Parser {
 public:
  explicit Parser(std::string_view text) : in_(text, token_length) {}

  Function parse() {
    while (!in_.peek().empty()) {
      if (in_.accept(";") || in_.accept("\n")) continue;
      if (in_.accept("symbols")) {
        list([&] { declare_symbol(); });
      } else if (in_.accept("return")) {
        std::ranges::copy(uses(), std::back_inserter(function_.outputs));
      } else {
        statement();
      }
      in_.require(in_.is_at_end_of_statement(), "the end of the statement");
    }
    return std::move(function_);
  }

 private:
  static constexpr int kDeepest = 32;
  static constexpr int kMostSymbols = 1 << 12;

  template <typename Item>
  void list(Item item) {
    do item();
    while (in_.accept(","));
  }

  template <typename Item>
  void bracketed(Item item) {
    in_.expect("[");
    if (in_.peek() != "]") list(item);
    in_.expect("]");
  }

  std::string quoted() {
    in_.require(in_.peek().starts_with('"'), "a string");
    const std::string_view token = in_.next();
    return std::string(token.substr(1, token.size() - 2));
  }

  void declare_symbol() {
    const std::string name(in_.next());
    const int index =
        name.empty()
            ? -1
            : Scanner(std::string_view(name).substr(1), token_length).accept_number<int>().value_or(-1);
    in_.require(index >= 0 && index < kMostSymbols && (name[0] == 's' || name[0] == 'n'), "a symbol");
    in_.expect("=");
    if (index >= std::ssize(function_.symbols)) function_.symbols.resize(index + 1);
    symbols_[name] = function_.symbols[index] = {size().hint(), form_of_symbol(index, name[0] == 's')};
  }

  Size factor(int depth) {
    in_.require(depth < kDeepest, "a simpler size");
    if (in_.accept("-")) return -factor(depth + 1);
    if (const auto constant = in_.accept_number<std::uint64_t>()) return static_cast<std::int64_t>(*constant);
    if (const auto symbol = symbols_.find(in_.peek()); symbol != symbols_.end()) {
      in_.next();
      return symbol->second;
    }
    const bool is_min = in_.accept("min");
    const bool is_max = !is_min && in_.accept("max");
    in_.require(in_.accept("("), "a size");
    Size inner = size(depth + 1);
    if (is_min || is_max) {
      in_.expect(",");
      inner = combine(is_min ? SizeOp::Min : SizeOp::Max, inner, size(depth + 1));
    }
    in_.expect(")");
    return inner;
  }

  Size size(int depth = 0) {
    Size sum;
    for (bool is_added = true;; is_added = in_.next() == "+") {
      Size term = factor(depth);
      while (in_.peek() == "*" || in_.peek() == "//" || in_.peek() == "%") {
        const std::string_view sign = in_.next();
        const SizeOp op = sign == "*" ? SizeOp::Multiply : sign == "%" ? SizeOp::Modulo : SizeOp::FloorDivide;
        term = combine(op, term, factor(depth));
      }
      sum = is_added ? sum + term : sum - term;
      if (in_.peek() != "+" && in_.peek() != "-") return sum;
    }
  }

  Sizes sizes() {
    Sizes all;
    bracketed([&] { all.push_back(size()); });
    return all;
  }

  Value type() {
    TensorMeta meta;
    in_.require(set_dtype(meta, in_.next()), "a dtype");
    if (in_.peek() != "[")
      return Value::number(dtype_of(meta), in_.accept("is") ? std::optional(size()) : std::nullopt);
    const Sizes lengths = sizes();
    const Sizes strides = in_.accept("strides") ? sizes() : contiguous_strides(lengths);
    in_.require(strides.size() == lengths.size(), "a stride for each size");
    meta.set_layout(lengths, strides);
    if (in_.accept("on")) in_.require(set_device(meta, quoted()), "a device");
    for (const Flag& flag : kFlags) meta.*flag.member = in_.accept(flag.name) == flag.value;
    return {.meta = std::make_shared<TensorMeta>(std::move(meta)), .offset = in_.accept("at") ? size() : 0};
  }

  ValueId definition() {
    if (in_.accept("_")) return -1;
    in_.expect("%");
    in_.require(in_.integer<int>() == std::ssize(function_.values), "the next value's number");
    in_.expect(":");
    return function_.add(type());
  }

  ValueId use() {
    in_.expect("%");
    const ValueId id = in_.integer<int>();
    in_.require(id < std::ssize(function_.values), "a value that is defined");
    return id;
  }

  ValueIds uses() {
    ValueIds ids;
    if (in_.peek() == "%") list([&] { ids.push_back(use()); });
    return ids;
  }

  Parameter scalar(const c10::Type& type) {
    if (in_.accept("None")) return {};
    if (in_.peek() == "True" || in_.peek() == "False") return {.constant = in_.next() == "True"};
    if (in_.peek().starts_with('"')) {
      TensorMeta meta;
      if (type.kind() != c10::TypeKind::DeviceObjType) return {.constant = quoted()};
      in_.require(set_device(meta, quoted()), "a device");
      return {.constant = device_of(meta)};
    }
    Scanner ahead = in_;
    const double sign = ahead.accept("-") ? -1 : 1;
    if (!Scanner(ahead).accept_number<std::uint64_t>()) {
      if (const std::optional<double> number = ahead.accept_number<double>()) {
        in_ = ahead;
        return {.constant = sign * *number};
      }
    }
    const Size value = size();
    return value.is_constant() ? Parameter{.constant = value.hint()}
                               : Parameter{.kind = Parameter::Kind::Size, .size = value};
  }

  Parameter parameter(c10::TypePtr type, ValueIds& operands) {
    if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    const bool takes_tensor = type->kind() == c10::TypeKind::TensorType;
    if (in_.peek() == "%") {
      const bool is_number = function_.values[operands.emplace_back(use())].is_number;
      return {.kind = is_number && takes_tensor ? Parameter::Kind::WrappedNumber : Parameter::Kind::Operand};
    }
    if (const auto list_type = type->cast<c10::ListType>(); list_type && in_.peek() == "[") {
      std::vector<Parameter> items;
      bracketed([&] { items.push_back(parameter(list_type->getElementType(), operands)); });
      return Parameter::list_of(list_type->getElementType(), std::move(items));
    }
    Parameter parameter = scalar(*type);
    if (takes_tensor && parameter.constant.isScalar())
      parameter.constant = wrapped_number(parameter.constant);
    return parameter;
  }

  std::shared_ptr<const Call> call(ValueIds& operands) {
    const std::string name(in_.next());
    const std::size_t dot = std::min(name.find('.'), name.size());
    const auto op = c10::Dispatcher::singleton().findSchema(
        {name.substr(0, dot), name.substr(std::min(dot + 1, name.size()))});
    in_.require(op.has_value(), "an operator");
    Call call{*op, facts_of(*op), {}};
    for (const c10::Argument& argument : op->schema().arguments()) {
      if (!call.parameters.empty()) in_.expect(",");
      call.parameters.push_back(parameter(argument.type(), operands));
    }
    const std::string key = to_string(call);
    return calls_.try_emplace(key, std::make_shared<Call>(std::move(call))).first->second;
  }

  void statement() {
    using Kind = Instruction::Kind;
    Instruction instruction;
    if (in_.peek() == "%" || in_.peek() == "_") {
      list([&] { instruction.results.push_back(definition()); });
      in_.expect("=");
      if (instruction.results.size() == 1 && instruction.results[0] >= 0 && in_.accept("input"))
        return function_.inputs.push_back(instruction.results[0]);
    }
    instruction.has_effect = in_.accept("effect");
    for (std::size_t kind = 1; kind < std::size(kKeywords) && instruction.kind == Kind::Compute; ++kind) {
      if (in_.accept(kKeywords[kind])) instruction.kind = static_cast<Kind>(kind);
    }
    if (instruction.kind == Kind::Python || instruction.kind == Kind::Exit)
      instruction.node = in_.integer<int>();
    if (instruction.calls_operator()) {
      instruction.call = call(instruction.operands);
    } else {
      instruction.operands = uses();
      if (in_.accept("checking")) instruction.checked = uses();
    }
    for (const ValueId id : instruction.results) {
      if (id >= 0 && instruction.kind == Kind::View && !instruction.operands.empty())
        function_.values[id].base = instruction.operands[0];
    }
    function_.instructions.push_back(std::move(instruction));
  }

  Scanner in_;
  Function function_;
  std::map<std::string, Size, std::less<>> symbols_;
  std::map<std::string, std::shared_ptr<const Call>> calls_;
  Assumptions of_divisors_;
};

}  // namespace

Function parse(std::string_view text) { return Parser(text).parse(); }

}  // namespace torchtrace::ir
