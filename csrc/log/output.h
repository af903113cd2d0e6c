// Where log lines go. The only user of spdlog.
#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace spdlog {
class logger;
}

namespace torchtrace::log {

// Not thread-safe: it has no lock of its own that a fork could leave held.
class Output {
 public:
  // Appends to the file at `path`, or to standard error if that is empty. Throws SettingsError.
  explicit Output(const std::string& path);

  // Adds a newline. The line is with the operating system when this returns. Throws SettingsError if a file
  // doesn't take it; a closed standard error is no reason to stop the program.
  void write(std::string_view line);

 private:
  class Sink;
  std::shared_ptr<Sink> sink_;
  std::shared_ptr<spdlog::logger> logger_;
  std::string path_;
};

}  // namespace torchtrace::log
