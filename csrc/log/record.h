// One log record, as text or as JSON.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "log/log.h"

namespace torchtrace::log {

struct Record {
  Topic topic = Topic::Stubs;
  std::string_view message;
  std::span<const Field> fields{};
  std::optional<std::int64_t> rank{};
  double time = 0;  // seconds since the Unix epoch
};

// "[topic] message", or "[topic] [rank 1] message". Neither ends in a newline.
std::string as_text(const Record& record);
// One line, valid JSON whatever the strings hold: bytes that are not UTF-8 become U+FFFD.
std::string as_json(const Record& record);

}  // namespace torchtrace::log
