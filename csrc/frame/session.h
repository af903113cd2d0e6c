// The cache. A session holds all that was compiled for one function or module with one set of options.
#pragma once

#include <chrono>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "frame/history.h"
#include "guards/checker.h"
#include "trace/tracer.h"

namespace torchtrace {

// One compiled version of a site.
struct Entry {
  std::shared_ptr<const GuardSet> guards;
  // Those of traces that broke for a reason that may pass. Once one fails, the site is traced again.
  std::vector<GuardSet> preconditions;
  Ref function;                      // the rewritten code; null to run the frame in CPython
  std::unique_ptr<Checker> checker;  // gives the tuple that the function takes
  bool resumes = false;              // the function returns (resume stub, state)
  std::shared_ptr<TraceRecord> record;
  bool needs_recheck = false;
  bool lacks_mortals = false;  // it is for resumed frames, none of whose values showed when it died
  // For a side exit.
  PyObject* compiled = nullptr;  // the stub, which the function holds
  TraceSettings settings;

  // The members that can lead back to the session's owner; see sweep.h.
  void list_references(std::vector<const Ref*>& into) const {
    into.push_back(&function);
    guards->list_references(into);
    for (const GuardSet& each : preconditions) each.list_references(into);
  }
};

// The function that users think of a site as part of. For a module, that is its forward.
struct Subject {
  Ref code;
  Ref globals;

  static Subject of(PyObject* function) {
    return {Ref::create(PyFunction_GET_CODE(function)), Ref::create(PyFunction_GET_GLOBALS(function))};
  }
};

// A place from which code is traced: the start of a function, or the point after a break.
struct Site {
  // How the hook treats the function's frames.
  enum class Interest : std::uint8_t { Unknown, Never, NorInItsCallees, IfGivenTensors, Always };

  Start start;
  Subject subject;
  Ref code;  // of the outermost frame
  Ref stub;  // the resume stub that leads here, if any
  Interest interest = Interest::Unknown;

  std::vector<Shared<const Entry>> entries;
  std::set<std::string> varying;  // see TraceSettings
  int compile_count = 0;
  bool has_graph = false;
  bool stays_static = false;   // its backend has failed on a generalised graph
  bool reads_no_data = false;  // or on one with late numbers
  bool has_guessed_wrong = false;
  bool is_closed = false;  // nothing more is compiled for it
  Ref continuation;        // made when the frames first have to finish in CPython
  History history;

  // Who is compiling it now. Another thread waits for the result, unless it is in a forked child.
  std::thread::id compiler;
  int compiler_process = 0;
  std::chrono::steady_clock::time_point compile_start;

  void list_references(std::vector<const Ref*>& into) const {
    into.insert(into.end(), {&subject.code, &subject.globals, &code, &continuation});
    for (const FrameShape& frame : start.frames) into.insert(into.end(), {&frame.code, &frame.globals});
    for (const auto& entry : entries) entry->list_references(into);
  }
};

class Session : public SharesItself<Session> {
 public:
  // `options` is a torchtrace._capture.options.Options. The session ends with `owner`, which is None for
  // `with`.
  static Shared<Session> find(PyObject* owner, PyObject* options);
  static void reset_all();
  static std::vector<Shared<Session>> all();
  static std::size_t site_count();

  Session(PyObject* owner, PyObject* options);

  // `shown` is the function to report it as.
  Shared<Site> entry_site(PyObject* function, PyObject* shown);
  Shared<Site> resume_site(Start start, const Site& from);
  std::vector<Shared<Site>> sites() const;

  // Drops the sites and stubs of the functions with this code.
  void forget(const std::unordered_set<PyObject*>& codes);

  PyObject* owner() const { return owner_; }
  const Ref& owner_watch() const { return owner_watch_; }
  bool belongs_to(PyObject* owner) const { return owner_ == owner; }
  // Whether it serves `with optimize(...)`, and so any function.
  bool is_ambient() const { return owner_ == Py_None; }
  bool is_retired() const { return is_retired_; }
  // Drops the cache and the stubs. Frames that are running finish in CPython.
  void retire();
  // Retires it, unless it is one of the `spared`.
  void lose_owner();

  // How many more sessions are to outlive their owners, for a report at the end of the program.
  static inline int spared = 0;

  Ref options;  // null once it is retired
  const bool may_break;
  std::vector<Ref> stubs;

 private:
  void drop_where(const auto& has_code);

  PyObject* owner_;  // never followed: only compared
  Ref owner_watch_;
  bool is_retired_ = false;
  std::unordered_map<PyObject*, Shared<Site>> entry_sites_;  // by code object
  std::vector<Shared<Site>> resume_sites_;
};

}  // namespace torchtrace
