#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "catch.h"
#include "log/record.h"
#include "log/settings.h"

namespace torchtrace::log {
namespace {

using Lines = std::vector<std::string>;

// An empty folder for log files. Afterwards the log is silent and its variables are unset.
class LogFolder {
 public:
  LogFolder() { std::filesystem::create_directory(folder_); }
  LogFolder(const LogFolder&) = delete;
  LogFolder& operator=(const LogFolder&) = delete;
  ~LogFolder() {  // NOLINT(bugprone-exception-escape): turning all topics off can't fail
    for (const char* name : {"TORCHTRACE_LOG_FILE", "TORCHTRACE_LOG_FORMAT", "RANK"}) unsetenv(name);
    set_topics("");
    std::filesystem::remove_all(folder_);
  }

  void log_to(const std::string& name) const { setenv("TORCHTRACE_LOG_FILE", (folder_ / name).c_str(), 1); }

  Lines lines_of(const std::string& name) const {
    std::ifstream file(folder_ / name);
    Lines lines;
    for (std::string line; std::getline(file, line);) lines.push_back(line);
    return lines;
  }

 private:
  std::filesystem::path folder_ =
      std::filesystem::temp_directory_path() / ("torchtrace-log-test-" + std::to_string(getpid()));
};

template <typename Action>
std::string settings_error(Action action) {
  try {
    action();
  } catch (const SettingsError& error) {
    return error.what();
  }
  return "no error";
}

TEST_CASE("case, spaces and a leading plus don't matter in topics") {
  const TopicRequest request = parse_topics(" Stubs , +graph_breaks,, + TIMING\t,");
  CHECK(request.topics == (bit_of(Topic::Stubs) | bit_of(Topic::GraphBreaks) | bit_of(Topic::Timing)));
  CHECK(request.unknown.empty());
  CHECK(parse_topics("").topics == 0);
}

TEST_CASE("every topic is in all, in the help and in the warning") {
  for (int index = 0; index <= static_cast<int>(Topic::Dedup); ++index) {
    const auto topic = static_cast<Topic>(index);
    CHECK(parse_topics(name_of(topic)).topics == bit_of(topic));
    CHECK((parse_topics("all").topics & bit_of(topic)) != 0);
    CHECK(help_text().find(name_of(topic)) != std::string::npos);
    CHECK(unknown_topics_warning({"x"}).find(name_of(topic)) != std::string::npos);
  }
  CHECK(parse_topics("help").wants_help);
}

TEST_CASE("unknown topics share one warning, and the known ones still count") {
  const TopicRequest request = parse_topics("stub,guards,gaurds,stub");
  CHECK(request.topics == bit_of(Topic::Guards));
  CHECK(unknown_topics_warning(request.unknown).starts_with("unknown log topics 'stub', 'gaurds';"));
}

TEST_CASE("TORCH_LOGS turns on only the topics that PyTorch knows") {
  CHECK(parse_torch_topics("+dynamo,+guards,-recompiles,stubs,all") == bit_of(Topic::Guards));
}

TEST_CASE("a path expands rank and pid, and nothing else") {
  CHECK(expand_path("{rank}/{pid}-{rank}{x}%s", 3, 41) == "3/41-3{x}%s");
}

TEST_CASE("a text line names its topic, and its rank if there is one") {
  CHECK(as_text({.topic = Topic::Stubs, .message = "{} %v"}) == "[stubs] {} %v");
  CHECK(as_text({.topic = Topic::Dedup, .message = "a\nb\n", .rank = 2}) == "[dedup] [rank 2] a\nb");
}

TEST_CASE("a JSON line has the common fields, then the topic's") {
  const std::vector<Field> fields = {{"parent", {}}, {"lineno", 7}, {"ms", 0.5}, {"bad", NAN}, {"name", "f"}};
  CHECK(as_json({.message = "hi", .fields = fields, .time = 1.25}) ==
        R"({"version": 1, "topic": "stubs", "time": 1.25, "rank": 0, "message": "hi", )"
        R"("parent": null, "lineno": 7, "ms": 0.5, "bad": null, "name": "f"})");
}

TEST_CASE("any bytes make one line of valid JSON") {
  const Ref read_message =
      evaluate("lambda line: json.loads(*line.decode().splitlines())['message']", "import json");
  const auto through_json = [&](std::string_view message) {
    const std::string line = as_json({.message = message});
    return str_of(
        call_python(read_message, steal_or_throw(PyBytes_FromStringAndSize(line.data(), line.size()))));
  };
  std::string text = "é\u0085\u2028漢😀";
  for (int code = 0; code < 128; ++code) text += static_cast<char>(code);
  CHECK(through_json(text) == text);
  CHECK(through_json("a\xFFz") == "a\uFFFDz");
  for (const char* broken : {"\xC0\x80", "\xE0\x80\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xF0\x9F"}) {
    CHECK(through_json(broken).starts_with("\uFFFD"));
  }
}

TEST_CASE("enabled topics are appended to the file at once") {
  const LogFolder folder;
  setenv("RANK", "3", 1);
  folder.log_to("{rank}.log");
  set_topics("stubs");
  write(Topic::Stubs, "first");
  write(Topic::Guards, "unwanted");
  set_topics("guards");
  write(Topic::Guards, "second");
  CHECK_FALSE(enabled(Topic::Stubs));
  CHECK(folder.lines_of("3.log") == Lines{"[stubs] [rank 3] first", "[guards] [rank 3] second"});
}

TEST_CASE("bad settings are errors that name the cause, and enable nothing") {
  const LogFolder folder;
  folder.log_to("missing/log");
  CHECK(settings_error([] { set_topics("stubs"); }).ends_with("missing/log': No such file or directory"));
  setenv("TORCHTRACE_LOG_FORMAT", "xml", 1);
  CHECK(settings_error([] { set_topics("stubs"); }) ==
        "TORCHTRACE_LOG_FORMAT is 'xml', but must be 'text' or 'json'");
  CHECK(settings_error([] { set_topics(""); }) == "no error");
  CHECK_FALSE(enabled(Topic::Stubs));
}

TEST_CASE("the lines of several threads stay whole") {
  const LogFolder folder;
  folder.log_to("log");
  set_topics("stubs");
  const std::string message(10000, 'x');
  {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int i = 0; i < 50; ++i) write(Topic::Stubs, message);
      });
    }
  }
  CHECK(std::ranges::count(folder.lines_of("log"), "[stubs] " + message) == 200);
}

TEST_CASE("a child forked amid logging writes to its own file") {
  const LogFolder folder;
  folder.log_to("{pid}.log");
  set_topics("stubs");
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) write(Topic::Stubs, "parent");
  });
  for (int i = 0; i < 5; ++i) {
    const pid_t child = fork();
    REQUIRE(child >= 0);
    if (child == 0) {
      alarm(20);
      write(Topic::Stubs, "child");
      _exit(0);
    }
    waitpid(child, nullptr, 0);
    CHECK(folder.lines_of(std::to_string(child) + ".log") == Lines{"[stubs] child"});
  }
}

}  // namespace
}  // namespace torchtrace::log
