// What the parsers of the graph's text and of the IR's share.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace torchtrace {

// Says what was expected, and at which line and column.
struct ParseError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Scanner {
 public:
  // The length of the word, number or string that `rest` starts with. Zero means one character, and npos
  // a string without an end.
  using TokenLength = std::size_t (*)(std::string_view rest);

  Scanner(std::string_view text, TokenLength token_length) : text_(text), token_length_(token_length) {}

  // The next token; empty at the end.
  std::string_view peek() {
    position_ = std::min(text_.find_first_not_of(" \t\r", position_), text_.size());
    const std::string_view rest = text_.substr(position_);
    const std::size_t length = token_length_(rest);
    if (length == std::string_view::npos) fail("unterminated string");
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

  template <typename Integer = std::int64_t>
  Integer integer() {
    const std::optional<Integer> value = accept_number<Integer>();
    require(value.has_value(), "an integer");
    return *value;
  }

  void require(bool is_there, const std::string& what) const {
    if (!is_there) fail("expected " + what);
  }

  [[noreturn]] void fail(const std::string& problem) const {
    const std::string_view before = text_.substr(0, position_);
    const std::size_t line_start = before.rfind('\n') + 1;
    throw ParseError(problem + " at line " + std::to_string(std::ranges::count(before, '\n') + 1) +
                     ", column " + std::to_string(position_ - line_start + 1));
  }

 private:
  std::string_view text_;
  TokenLength token_length_;
  std::size_t position_ = 0;
};

}  // namespace torchtrace
