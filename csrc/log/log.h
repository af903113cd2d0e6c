// Log topics. The environment is read at first use.
#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace torchtrace::log {

enum class Topic : std::uint8_t {
  Stubs,
  GraphBreaks,
  GraphCode,
  GraphSizes,
  Guards,
  Recompiles,
  Bytecode,
  Timing,
  Dedup,
  Fallbacks,
  Source,
  Plan,
};

// A topic's own datum, for the JSON format. std::monostate is null.
struct Field {
  std::string name;
  std::variant<std::monostate, std::int64_t, double, std::string> value;
};

// A mistake in the user's log settings, such as a file that can't be written.
struct SettingsError : std::exception {
  explicit SettingsError(std::string text) : message(std::move(text)) {}
  const char* what() const noexcept override { return message.c_str(); }
  std::string message;
};

// All three throw SettingsError, and are safe in any thread and after a fork.
bool enabled(Topic topic);
// Does nothing unless the topic is enabled.
void write(Topic topic, const std::string& message, const std::vector<Field>& fields = {});
// Replaces the enabled topics with a comma-separated list, and reads the file and format settings again.
void set_topics(std::string_view topics);

}  // namespace torchtrace::log
