#include "targets/cuda/policy.h"

#include <algorithm>
#include <utility>

namespace torchtrace::cuda {

RecordingPolicy::Decision RecordingPolicy::decide(std::span<void* const> addresses,
                                                  std::span<const std::int64_t> symbols,
                                                  std::uint64_t settings) {
  inputs_.resize(addresses.size());
  const bool forgets = review_inputs(addresses, std::exchange(settings_, settings) != settings);
  if (forgets) {
    sightings_.clear();
    recordings_ = 1;
  }
  return {is_settled_ ? recording_for(symbols) : kNone, forgets};
}

// Each change of mind doubles the wait for the next, so that a restless program spends little on recording.
bool RecordingPolicy::review_inputs(std::span<void* const> addresses, bool have_settings_changed) {
  constexpr std::int64_t kLongestDelay = 1024;
  bool is_void = is_settled_ && have_settings_changed;
  bool has_newcomer = false;
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    Input& input = inputs_[i];
    const bool has_moved = std::exchange(input.address, addresses[i]) != addresses[i];
    input.steady_calls = has_moved ? 0 : input.steady_calls + 1;
    if (has_moved && input.is_trusted) {
      input.patience *= 8;
      is_void = true;
    }
    has_newcomer |= !input.is_trusted && input.steady_calls >= input.patience;
  }
  // Libraries choose and load their kernels on a first call, which can't be recorded.
  calls_to_review_ = std::max<std::int64_t>(calls_to_review_ - 1, have_settings_changed ? 1 : 0);
  if (!is_void && (calls_to_review_ > 0 || (is_settled_ && !has_newcomer))) return false;

  is_settled_ = !is_void;
  for (Input& input : inputs_) input.is_trusted = is_settled_ && input.steady_calls >= input.patience;
  std::int64_t& wait = is_void ? pause_ : delay_;
  calls_to_review_ = wait = std::min(2 * wait, kLongestDelay);
  return true;
}

int RecordingPolicy::recording_for(std::span<const std::int64_t> symbols) {
  // Recording costs about as much as this many calls save.
  constexpr int kSightingsToRecord = 8;
  constexpr std::size_t kMostRemembered = 256;
  if (symbols.empty()) return kAnySizes;
  if (sightings_.size() >= kMostRemembered)
    std::erase_if(sightings_, [](const auto& entry) { return entry.second.recording == kAnySizes; });
  Sighting& sighting = sightings_[{symbols.begin(), symbols.end()}];
  if (sighting.recording == kAnySizes && recordings_ < kMostRecordings &&
      ++sighting.count >= kSightingsToRecord)
    sighting.recording = recordings_++;
  return sighting.recording;
}

}  // namespace torchtrace::cuda
