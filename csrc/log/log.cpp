#include "log/log.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <charconv>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <optional>

#include "log/output.h"
#include "log/record.h"
#include "log/settings.h"

namespace torchtrace::log {
namespace {

// The value of `enabled_topics` until the environment has been read.
constexpr TopicSet kUnread = ~TopicSet{0};
std::atomic<TopicSet> enabled_topics = kUnread;

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// Read for each record, since launchers that fork set it in the child.
std::optional<std::int64_t> current_rank() {
  const std::string text = environment("RANK");
  const char* end = text.data() + text.size();
  std::int64_t rank = 0;
  const auto parsed = std::from_chars(text.data(), end, rank);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(rank) : std::nullopt;
}

// Everything but `enabled_topics`. Its lock is never held while Python runs.
class Log {
 public:
  // Never destroyed, since other threads may log during exit.
  static Log& instance() {
    static Log* const log = new Log();
    return *log;
  }

  TopicSet read_environment() {
    const std::scoped_lock lock(mutex_);
    if (enabled_topics == kUnread) {
      TopicRequest request = parse_topics(environment("TORCHTRACE_LOGS"));
      request.topics |= parse_torch_topics(environment("TORCH_LOGS"));
      apply(request);
    }
    return enabled_topics;
  }

  void set_topics(std::string_view topics) {
    const std::scoped_lock lock(mutex_);
    apply(parse_topics(topics));
  }

  void write(Record record) {
    const std::scoped_lock lock(mutex_);
    record.rank = current_rank();
    record.time = std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
    output_for(record.rank).write(format_ == Format::Json ? as_json(record) : as_text(record));
  }

 private:
  // A child must not inherit the lock from a thread that it doesn't have.
  Log() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  // Settings that are wrong enable nothing, and are wrong again at the next attempt.
  void apply(const TopicRequest& request) {
    if (request.topics != 0) {
      const Format format = parse_format(environment("TORCHTRACE_LOG_FORMAT"));
      std::string pattern = environment("TORCHTRACE_LOG_FILE");
      open(expand_path(pattern, current_rank().value_or(0), getpid()));
      format_ = format;
      path_pattern_ = std::move(pattern);
    }
    // These are for the person at the terminal, not for whatever reads the log file.
    if (request.wants_help) tell_user(help_text());
    if (!request.unknown.empty()) tell_user(unknown_topics_warning(request.unknown));
    enabled_topics = request.topics;
  }

  static void tell_user(const std::string& text) { Output("").write("torchtrace: " + text); }

  void open(const std::string& path) {
    output_ = Output(path);
    path_ = path;
  }

  // After a fork, {pid} and {rank} may stand for another file.
  Output& output_for(std::optional<std::int64_t> rank) {
    const std::string path = expand_path(path_pattern_, rank.value_or(0), getpid());
    if (path != path_) open(path);
    return output_;
  }

  std::mutex mutex_;
  Format format_ = Format::Text;
  std::string path_pattern_;
  std::string path_;
  Output output_{""};
};

}  // namespace

bool enabled(Topic topic) {
  TopicSet topics = enabled_topics.load(std::memory_order_relaxed);
  if (topics == kUnread) [[unlikely]] {
    topics = Log::instance().read_environment();
  }
  return (topics & bit_of(topic)) != 0;
}

void write(Topic topic, const std::string& message, const std::vector<Field>& fields) {
  if (enabled(topic)) Log::instance().write({.topic = topic, .message = message, .fields = fields});
}

void set_topics(std::string_view topics) { Log::instance().set_topics(topics); }

}  // namespace torchtrace::log
