#include "log/record.h"

#include <array>
#include <charconv>
#include <cmath>

#include "log/settings.h"

namespace torchtrace::log {
namespace {

constexpr std::int64_t kJsonVersion = 1;

struct Character {
  char32_t code = 0;
  std::size_t length = 1;
};

// The first character of UTF-8 text. Overlong forms and surrogates are as invalid as stray bytes.
Character decode(std::string_view text) {
  constexpr Character kInvalid{.code = 0xFFFD};
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return {.code = lead};
  if (lead < 0xC2 || lead > 0xF4) return kInvalid;
  const std::size_t length = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  if (text.size() < length) return kInvalid;
  char32_t code = lead & (0x7FU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xC0) != 0x80) return kInvalid;
    code = code << 6 | (next & 0x3F);
  }
  const bool is_overlong = (length == 3 && code < 0x800) || (length == 4 && code < 0x10000);
  if (is_overlong || (code >= 0xD800 && code <= 0xDFFF) || code > 0x10FFFF) return kInvalid;
  return {code, length};
}

// Control characters, and whatever else some reader takes for the end of a line.
bool needs_escape(char32_t code) {
  return code < 0x20 || (code >= 0x7F && code <= 0x9F) || code == 0x2028 || code == 0x2029 || code == 0xFFFD;
}

std::string json_of(std::string_view text) {
  std::string json = "\"";
  while (!text.empty()) {
    const auto [code, length] = decode(text);
    if (code == '"' || code == '\\') {
      json += {'\\', text.front()};
    } else if (code == '\n') {
      json += "\\n";
    } else if (needs_escape(code)) {
      json += "\\u";
      for (const int shift : {12, 8, 4, 0}) json += "0123456789abcdef"[code >> shift & 0xF];
    } else {
      json += text.substr(0, length);
    }
    text.remove_prefix(length);
  }
  return json + '"';
}

std::string json_of(std::monostate /*null*/) { return "null"; }
std::string json_of(std::int64_t number) { return std::to_string(number); }

std::string json_of(double number) {
  if (!std::isfinite(number)) return "null";
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr};
}

}  // namespace

std::string as_text(const Record& record) {
  std::string line = "[" + std::string(name_of(record.topic)) + "] ";
  if (record.rank) line += "[rank " + std::to_string(*record.rank) + "] ";
  return line.append(record.message.substr(0, record.message.find_last_not_of('\n') + 1));
}

std::string as_json(const Record& record) {
  std::string line = "{\"version\": " + json_of(kJsonVersion);
  const auto add = [&](std::string_view name, const auto& value) {
    line += ", " + json_of(name) + ": " + json_of(value);
  };
  add("topic", name_of(record.topic));
  add("time", record.time);
  add("rank", record.rank.value_or(0));
  add("message", record.message);
  for (const Field& field : record.fields) {
    std::visit([&](const auto& value) { add(field.name, value); }, field.value);
  }
  return line + "}";
}

}  // namespace torchtrace::log
