// Checks a guard set quickly, by remembering the objects that satisfied it last time.
//
// A model is thousands of guards on objects that never change. As long as a dict's version is the same, so is
// all that was read from it, and those guards need no look at all. What remains is a flat list of
// words and other comparisons, then the few "live" guards, on what differs from call to call. If a comparison
// fails, the whole set is checked in the plain way, so the shortcut can only ever save time.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "guards/guard_set.h"
#include "python/shared.h"

namespace torchtrace {

class Checker {
 public:
  // `wanted` are the sources whose values a successful check gives.
  Checker(std::shared_ptr<const GuardSet> guards, std::vector<SourceId> wanted);
  ~Checker();
  Checker(const Checker&) = delete;
  Checker& operator=(const Checker&) = delete;

  // A tuple of the wanted values, or null if the guards don't hold.
  Ref check(std::span<PyObject* const> arguments, const Modes& modes);
  // How many checks have succeeded only the slow way.
  std::int64_t times_learned() const { return times_learned_; }

 private:
  struct Witness;
  // What a source was last time, and how often that has changed.
  struct History {
    const PyObject* object = nullptr;
    std::uint64_t version = 0;
    std::uint8_t object_changes = 0;
    std::uint8_t version_changes = 0;
  };
  class Learner;

  // Fills the new tuple `wanted`.
  bool check_live(const Witness& witness, std::span<PyObject* const> arguments, PyObject* wanted);
  Ref gather(std::span<const Ref> values) const;

  std::shared_ptr<const GuardSet> guards_;
  std::vector<SourceId> wanted_;
  std::vector<History> history_;
  Shared<const Witness> witness_;
  std::int64_t times_learned_ = 0;
  std::vector<Ref> spare_values_;  // all null; a check takes it, so that another can start meanwhile
};

}  // namespace torchtrace
