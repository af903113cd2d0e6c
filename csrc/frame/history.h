// What happened at a site, kept for reports. It holds only text and numbers, so it keeps nothing alive, and
// it grows only when the site is compiled, which recompile_limit bounds.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "frame/break.h"
#include "guards/explain.h"
#include "python/shared.h"

namespace torchtrace {

struct Entry;
class Session;

// Numbers a call into a session. The frames that it captures on the way are part of the same call.
class CallScope {
 public:
  struct Call {
    const Session* session = nullptr;
    long long number = 0;
  };

  explicit CallScope(const Session& session);
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;
  ~CallScope() { current_ = outer_; }

 private:
  Call& current_;
  Call outer_;
};

// The path of a call is whatever still bears its number, so a loop of any length needs no list.
struct Visits {
  long long count = 0;
  long long last_call = 0;
  long long order = 0;  // rises with each place that a call comes to for the first time

  void add();
};

// One trace that became an entry.
struct TraceRecord {
  // The first line of the function that was called. Under `with optimize(...)`, all the functions under one
  // decorator share its wrapper's site.
  SourceLine function;
  bool is_recompile = false;
  std::vector<Difference> differences;
  std::string stub;  // the compiled stub's name, if there was tensor work
  std::optional<Break> ending;
  std::vector<Weak<const Site>> successors;
  bool raises = false;  // so the frame is left to CPython
  Weak<const Entry> entry;
  double trace_seconds = 0;
  double backend_seconds = 0;
  Visits visits;
};

struct History {
  std::vector<std::shared_ptr<TraceRecord>> traces;
  Visits misses;                  // the calls that no entry served
  std::optional<Break> obstacle;  // the latest reason for one
};

}  // namespace torchtrace
