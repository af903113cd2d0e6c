#include "log/settings.h"

#include <algorithm>

namespace torchtrace::log {
namespace {

struct TopicInfo {
  Topic topic;
  std::string_view name;
  bool known_to_torch;
  std::string_view description;
};

// In the order of the enumeration.
constexpr TopicInfo kTopics[] = {
    {Topic::Stubs, "stubs", false, "each stub as it is made, and the graph that it stands for"},
    {Topic::GraphBreaks, "graph_breaks", true, "where and why a graph ends early"},
    {Topic::GraphCode, "graph_code", true, "the Python code of each graph"},
    {Topic::GraphSizes, "graph_sizes", true, "the size of each tensor in each graph"},
    {Topic::Guards, "guards", true, "the conditions under which a graph is reused"},
    {Topic::Recompiles, "recompiles", true, "the guards that failed before a frame was traced again"},
    {Topic::Bytecode, "bytecode", true, "the original and the rewritten bytecode"},
    {Topic::Timing, "timing", false, "how long each stage of a compilation took"},
    {Topic::Dedup, "dedup", false, "the regions that deduplication shared, and why others were not"},
    {Topic::Fallbacks, "fallbacks", false, "each reason for which a native graph ran through Python"},
    {Topic::Source, "source", false, "the rewritten code as Python"},
    {Topic::Plan, "plan", false, "the kernels and calls that each native graph runs"},
};

std::string normalized(std::string_view word) {
  constexpr std::string_view kSpaces = " \t\r\n";
  word.remove_prefix(std::min(word.find_first_not_of(kSpaces), word.size()));
  word = word.substr(0, word.find_last_not_of(kSpaces) + 1);
  std::string lower(word);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

std::vector<std::string> entries_of(std::string_view list) {
  std::vector<std::string> entries;
  while (!list.empty()) {
    const std::size_t comma = std::min(list.find(','), list.size());
    std::string entry = normalized(list.substr(0, comma));
    if (entry.starts_with('+')) entry = normalized(entry.substr(1));
    if (!entry.empty()) entries.push_back(std::move(entry));
    list.remove_prefix(std::min(comma + 1, list.size()));
  }
  return entries;
}

const TopicInfo* find_topic(std::string_view name) {
  const TopicInfo* found = std::ranges::find(kTopics, name, &TopicInfo::name);
  return found == std::end(kTopics) ? nullptr : found;
}

std::string help_row(std::string_view name, std::string_view description) {
  constexpr std::size_t kNameWidth = 14;
  return "\n  " + std::string(name) + std::string(kNameWidth - name.size(), ' ') + std::string(description);
}

void replace_all(std::string& text, std::string_view from, const std::string& to) {
  for (std::size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
}

}  // namespace

std::string_view name_of(Topic topic) { return kTopics[static_cast<std::size_t>(topic)].name; }

TopicRequest parse_topics(std::string_view list) {
  TopicRequest request;
  for (std::string& entry : entries_of(list)) {
    if (const TopicInfo* info = find_topic(entry)) {
      request.topics |= bit_of(info->topic);
    } else if (entry == "all") {
      for (const TopicInfo& each : kTopics) request.topics |= bit_of(each.topic);
    } else if (entry == "help") {
      request.wants_help = true;
    } else if (std::ranges::find(request.unknown, entry) == request.unknown.end()) {
      request.unknown.push_back(std::move(entry));
    }
  }
  return request;
}

TopicSet parse_torch_topics(std::string_view list) {
  TopicSet topics = 0;
  for (const std::string& entry : entries_of(list)) {
    const TopicInfo* info = find_topic(entry);
    if (info != nullptr && info->known_to_torch) topics |= bit_of(info->topic);
  }
  return topics;
}

std::string help_text() {
  std::string text = "TORCHTRACE_LOGS is a comma-separated list of topics:";
  for (const TopicInfo& info : kTopics) text += help_row(info.name, info.description);
  return text + help_row("all", "all of the above") + help_row("help", "this list") +
         "\nTORCHTRACE_LOG_FILE=path writes to a file; {rank} and {pid} in the path are expanded."
         "\nTORCHTRACE_LOG_FORMAT=json writes one JSON object a line.";
}

std::string unknown_topics_warning(const std::vector<std::string>& unknown) {
  std::string text = unknown.size() == 1 ? "unknown log topic" : "unknown log topics";
  for (const std::string& name : unknown) text += (&name == unknown.data() ? " '" : ", '") + name + "'";
  text += "; the known ones are ";
  for (const TopicInfo& info : kTopics) text += std::string(info.name) + ", ";
  return text + "all and help";
}

Format parse_format(std::string_view name) {
  const std::string word = normalized(name);
  if (word.empty() || word == "text") return Format::Text;
  if (word == "json") return Format::Json;
  throw SettingsError("TORCHTRACE_LOG_FORMAT is '" + std::string(name) + "', but must be 'text' or 'json'");
}

std::string expand_path(std::string_view pattern, std::int64_t rank, std::int64_t pid) {
  std::string path(pattern);
  replace_all(path, "{rank}", std::to_string(rank));
  replace_all(path, "{pid}", std::to_string(pid));
  return path;
}

}  // namespace torchtrace::log
