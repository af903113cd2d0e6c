// The meaning of the log settings, apart from where they come from and what is done with them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "log/log.h"

namespace torchtrace::log {

using TopicSet = std::uint32_t;

constexpr TopicSet bit_of(Topic topic) { return TopicSet{1} << static_cast<unsigned>(topic); }

std::string_view name_of(Topic topic);

struct TopicRequest {
  TopicSet topics = 0;
  bool wants_help = false;
  std::vector<std::string> unknown{};
};

// For TORCHTRACE_LOGS and set_logs. Case, spaces and a leading + don't matter.
TopicRequest parse_topics(std::string_view list);
// For TORCH_LOGS: the topics that PyTorch knows too. The other entries are PyTorch's business.
TopicSet parse_torch_topics(std::string_view list);

std::string help_text();
std::string unknown_topics_warning(const std::vector<std::string>& unknown);

enum class Format : std::uint8_t { Text, Json };

// Throws SettingsError.
Format parse_format(std::string_view name);

// Replaces each {rank} and {pid}.
std::string expand_path(std::string_view pattern, std::int64_t rank, std::int64_t pid);

}  // namespace torchtrace::log
