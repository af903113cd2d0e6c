// Any value of the log's environment variables has a meaning, or is a SettingsError.
#include <algorithm>
#include <cctype>

#include "fuzzer.h"
#include "log/settings.h"

namespace torchtrace {

void fuzz(std::string_view input) {
  const log::TopicRequest request = log::parse_topics(input);
  require((log::parse_torch_topics(input) & ~request.topics) == 0, "TORCH_LOGS enables no more", input);

  std::string shouted(input);
  std::ranges::transform(shouted, shouted.begin(), [](unsigned char letter) { return std::toupper(letter); });
  const log::TopicRequest again = log::parse_topics(" " + shouted + " ,," + shouted);
  require(again.topics == request.topics && again.wants_help == request.wants_help &&
              again.unknown == request.unknown,
          "case, spaces and repeats don't matter", input);

  const std::string warning = log::unknown_topics_warning(request.unknown);
  for (const std::string& name : request.unknown)
    require(warning.find(name) != std::string::npos, "the warning names each unknown topic", input);

  const std::string path = log::expand_path(input, 3, 45);
  require(path.find("{rank}") == std::string::npos && path.find("{pid}") == std::string::npos,
          "the path is expanded", input);
  try {
    log::parse_format(input);
  } catch (const log::SettingsError& error) {
    require(error.message.find(input) != std::string::npos, "the error shows the format", input);
  }
}

}  // namespace torchtrace
