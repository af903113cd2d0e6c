// Decides when the launches of one stretch are worth recording, and which of its inputs a recording may
// trust.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace torchtrace::cuda {

class RecordingPolicy {
 public:
  static constexpr int kNone = -1;
  static constexpr int kAnySizes = 0;  // the recording that leaves out whatever depends on a symbol
  static constexpr int kMostRecordings = 17;

  struct Decision {
    int recording = kNone;  // to replay, once it is made. One above kAnySizes is for just these symbols.
    bool forgets = false;   // all that were made are void
  };

  // For each call. `settings` stands for whatever else chooses kernels.
  Decision decide(std::span<void* const> addresses, std::span<const std::int64_t> symbols,
                  std::uint64_t settings);

  // Whether the recordings may take that input to stay where it is.
  bool is_trusted(std::size_t input) const { return inputs_[input].is_trusted; }

 private:
  struct Input {
    const void* address = nullptr;
    std::int64_t steady_calls = 0;
    std::int64_t patience = 2;  // how many of those earn trust. It grows each time that was misplaced.
    bool is_trusted = false;
  };
  struct Sighting {
    int count = 0;
    int recording = kAnySizes;
  };

  bool review_inputs(std::span<void* const> addresses, bool have_settings_changed);
  int recording_for(std::span<const std::int64_t> symbols);

  std::vector<Input> inputs_;
  std::uint64_t settings_ = 0;
  bool is_settled_ = false;
  std::int64_t calls_to_review_ = 3;
  std::int64_t delay_ = 2;  // between recordings that trust more and more
  std::int64_t pause_ = 1;  // without any, once they are void
  std::map<std::vector<std::int64_t>, Sighting> sightings_;
  int recordings_ = 1;
};

}  // namespace torchtrace::cuda
