#include "log/output.h"

#include <fcntl.h>
#include <spdlog/details/null_mutex.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "log/log.h"

namespace torchtrace::log {
namespace {

[[noreturn]] void fail(const std::string& path, int error) {
  throw SettingsError("can't write to TORCHTRACE_LOG_FILE '" + path +
                      "': " + std::generic_category().message(error));
}

int open_for_appending(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (descriptor < 0) fail(path, errno);
  return descriptor;
}

}  // namespace

// One system call for each record, so that the records of processes that share a file stay whole. spdlog's
// file sinks go through stdio, which splits a record that is longer than its buffer.
class Output::Sink final : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 public:
  explicit Sink(const std::string& path)
      : descriptor_(path.empty() ? STDERR_FILENO : open_for_appending(path)), is_owner_(!path.empty()) {}
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;
  ~Sink() override {
    if (is_owner_) ::close(descriptor_);
  }

  // The errno of the last failure, or 0. A logger would swallow an exception.
  int take_error() { return std::exchange(error_, 0); }

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    const std::string line = std::string(message.payload.data(), message.payload.size()) + '\n';
    for (std::string_view rest = line; !rest.empty() && error_ == 0;) {
      const ssize_t written = ::write(descriptor_, rest.data(), rest.size());
      if (written >= 0) {
        rest.remove_prefix(written);
      } else if (errno != EINTR) {
        error_ = errno;
      }
    }
  }
  void flush_() override {}

  int descriptor_;
  bool is_owner_;
  int error_ = 0;
};

Output::Output(const std::string& path)
    : sink_(std::make_shared<Sink>(path)),
      logger_(std::make_shared<spdlog::logger>("torchtrace", sink_)),
      path_(path) {}

void Output::write(std::string_view line) {
  logger_->log(spdlog::level::info, spdlog::string_view_t(line.data(), line.size()));
  const int error = sink_->take_error();
  if (error != 0 && !path_.empty()) fail(path_, error);
}

}  // namespace torchtrace::log
