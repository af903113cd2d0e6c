// What values hold, for telling whether some traced code had side effects.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "trace/trace.h"

namespace torchtrace {

// All that Python code can change in a trace, as it was when this was made. The data of tensors is not in it.
// Contents are compared, and not writes counted, so that no handler can forget to report one.
class State {
 public:
  explicit State(Trace& trace);
  // Forgets the effects since, if all they did was to swap items of dicts and put them back.
  void drop_undone_effects() const;
  // Words for one thing that has changed, if any has. Making objects is no change, nor is changing those.
  std::optional<std::string> first_change() const;

 private:
  Trace& trace_;
  std::size_t effect_count_;
  std::size_t snapshot_count_;
  Overrides overrides_;
  std::map<Value*, Value*> context_values_;
  std::vector<std::uint64_t> digests_;  // one for each value that can change
};

// All that rebuilding a new object would load. A part may be null.
void for_each_reference(const Value* value, const std::function<void(const Value*)>& visit);

// The iterators that an enumerate or a zip takes from, if it is between two items. Empty for anything else.
Values inner_iterators(const Value* value);

// Whether the value passes the test, or refers to one that does by way of objects that the trace made.
bool leads_to(const Value* value, const std::function<bool(const Value*)>& test);

}  // namespace torchtrace
