#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>

#include "ir/text.h"
#include "sizes/conditions.h"
#include "torch/layout.h"

namespace torchtrace::ir {
namespace {

// Splits the text into words, numbers, quoted strings and signs.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : text_(text) {}

  // Empty at the end.
  std::string_view peek() {
    position_ = std::min(text_.find_first_not_of(" \t\r", position_), text_.size());
    const std::string_view rest = text_.substr(position_);
    if (rest.starts_with('"')) return rest.substr(0, std::max<std::size_t>(rest.find('"', 1) + 1, 1));
    if (rest.starts_with("//")) return "//";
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
    return rest.substr(0, std::max<std::size_t>(length, 1));
  }

  std::string_view next() {
    const std::string_view token = peek();
    position_ += token.size();
    return token;
  }

  bool accept(std::string_view token) { return peek() == token && !next().empty(); }
  void expect(std::string_view token) { require(accept(token), "'" + std::string(token) + "'"); }
  bool is_at_end_of_statement() { return peek().empty() || peek() == ";" || peek() == "\n"; }

  // Nothing, with the token left, unless the next is a number of this type.
  template <typename Number>
  std::optional<Number> accept_number() {
    const std::string_view token = peek();
    Number value{};
    const auto [end, error] = std::from_chars(token.data(), token.data() + token.size(), value);
    if (error != std::errc() || end != token.data() + token.size()) return std::nullopt;
    next();
    return value;
  }

  int index() {
    const std::optional<int> value = accept_number<int>();
    require(value.has_value(), "an index");
    return *value;
  }

  std::string quoted() {
    require(peek().size() > 1 && peek()[0] == '"', "a string");
    const std::string_view token = next();
    return std::string(token.substr(1, token.size() - 2));
  }

  void require(bool is_there, const std::string& what) const {
    if (is_there) return;
    const auto line = std::ranges::count(text_.substr(0, position_), '\n') + 1;
    throw SyntaxError("expected " + what + " at line " + std::to_string(line));
  }

 private:
  std::string_view text_;
  std::size_t position_ = 0;
};

class Parser {
 public:
  explicit Parser(std::string_view text) : in_(text) {}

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

  void declare_symbol() {
    const std::string name(in_.next());
    const int index =
        name.empty() ? -1 : Tokens(std::string_view(name).substr(1)).accept_number<int>().value_or(-1);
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
    if (in_.accept("on")) in_.require(set_device(meta, in_.quoted()), "a device");
    for (const Flag& flag : kFlags) meta.*flag.member = in_.accept(flag.name) == flag.value;
    return {.meta = std::make_shared<TensorMeta>(std::move(meta)), .offset = in_.accept("at") ? size() : 0};
  }

  ValueId definition() {
    if (in_.accept("_")) return -1;
    in_.expect("%");
    in_.require(in_.index() == std::ssize(function_.values), "the next value's number");
    in_.expect(":");
    return function_.add(type());
  }

  ValueId use() {
    in_.expect("%");
    const ValueId id = in_.index();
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
      if (type.kind() != c10::TypeKind::DeviceObjType) return {.constant = in_.quoted()};
      in_.require(set_device(meta, in_.quoted()), "a device");
      return {.constant = device_of(meta)};
    }
    Tokens ahead = in_;
    const double sign = ahead.accept("-") ? -1 : 1;
    if (!Tokens(ahead).accept_number<std::uint64_t>()) {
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
    if (instruction.kind == Kind::Python || instruction.kind == Kind::Exit) instruction.node = in_.index();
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

  Tokens in_;
  Function function_;
  std::map<std::string, Size, std::less<>> symbols_;
  std::map<std::string, std::shared_ptr<const Call>> calls_;
  Assumptions of_divisors_;
};

}  // namespace

Function parse(std::string_view text) { return Parser(text).parse(); }

}  // namespace torchtrace::ir
