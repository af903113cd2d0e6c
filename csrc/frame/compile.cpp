#include "frame/compile.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>

#include "frame/backend.h"
#include "frame/capture.h"
#include "frame/install.h"
#include "frame/policy.h"
#include "python/package.h"

namespace torchtrace {
namespace {

class Stopwatch {
 public:
  // The seconds since the last lap.
  double lap() {
    const auto now = std::chrono::steady_clock::now();
    return std::chrono::duration<double>(now - std::exchange(last_, now)).count();
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

// As in "1.25 ms".
std::string duration_text(double seconds) {
  const std::string milliseconds = std::to_string(seconds * 1000);
  return milliseconds.substr(0, milliseconds.find('.') + 3) + " ms";
}

// The code that the user thinks of as called. A function that the hook picked up may be a decorator's
// wrapper.
Ref called_code(const Site& site, std::span<PyObject* const> arguments) {
  constexpr int kMostDecorators = 64;  // __wrapped__ can lead in a circle
  if (!site.start.frames.empty() || site.subject.code.get() != site.code.get()) return site.subject.code;
  PyObject* function = arguments[0];
  for (int depth = 0; depth < kMostDecorators; ++depth) {
    PyObject* attributes = reinterpret_cast<PyFunctionObject*>(function)->func_dict;
    PyObject* wrapped = attributes != nullptr ? PyDict_GetItem(attributes, "__wrapped__"_py) : nullptr;
    if (wrapped == nullptr || !PyFunction_Check(wrapped)) break;
    function = wrapped;
  }
  return Ref::create(PyFunction_GET_CODE(function));
}

bool is_same_function(const TraceRecord& left, const TraceRecord& right) {
  return left.function.function.get() == right.function.function.get() &&
         left.function.line == right.function.line;
}

TraceRecord new_record(const Site& site, PyObject* called, std::vector<Difference> causes) {
  const auto* code = reinterpret_cast<PyCodeObject*>(called);
  TraceRecord record;
  record.function = {Ref::create(code->co_filename), Ref::create(code->co_qualname), code->co_firstlineno};
  record.is_recompile = !causes.empty() || std::ranges::any_of(site.history.traces, [&](const auto& earlier) {
    return is_same_function(*earlier, record);
  });
  record.differences = std::move(causes);
  return record;
}

// Nothing if the frame is to run in CPython. A fault of our own also closes the site.
std::optional<Captured> try_capture(Session& session, Site& site, std::span<PyObject* const> arguments,
                                    TraceSettings& settings, const std::string& name) {
  std::string fault;
  try {
    return capture(session, site, arguments, settings);
  } catch (const PythonError& error) {
    if (error.matches(PyExc_RecursionError))
      return std::nullopt;  // the frame may need less depth than its trace
    if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError)) throw;
    fault = error.what();
  } catch (const std::logic_error& error) {
    fault = error.what();
  }
  report_internal_fault(site, name, fault);
  site.history.obstacle = Break::in(site, {Reason::Unsupported, "torchtrace failed with " + fault});
  site.is_closed = true;
  return std::nullopt;
}

// One trip from the miss to the entry. Returns the causes of another, if the backend needs a plainer graph.
std::vector<Difference> attempt(Session& session, Site& site, std::span<PyObject* const> arguments,
                                std::vector<Difference> causes) {
  const Ref options = session.options;  // the session drops its own if reset() is called meanwhile
  if (!options) return {};
  Stopwatch stopwatch;
  const Ref called = called_code(site, arguments);
  // A graph belongs to the function that it resumes, or else to the one that was called.
  const Ref own_code = site.stub ? site.start.frames.back().code : called;
  const std::string name = str_of(decode(own_code).object->co_name);
  TraceRecord record = new_record(site, called, std::move(causes));

  const std::vector<Difference> nearest = learn_from_miss(site, arguments, [&](const Entry& entry) {
    return !record.is_recompile || is_same_function(*entry.record, record);
  });
  if (!nearest.empty()) log_recompile(site, name, nearest);
  if (record.is_recompile)
    record.differences.insert(record.differences.end(), nearest.begin(), nearest.end());
  TraceSettings settings = settings_for(session, site, options);
  close_if_exhausted(session, site, settings.limits, nearest);
  if (site.is_closed) return {};

  std::optional<Captured> captured = try_capture(session, site, arguments, settings, name);
  if (!captured) return {};
  if (const std::optional<Break>& at = captured->ending) {
    if (at->cause.reason == Reason::Limit || !session.may_break) {
      give_up(session, site, *at);
      return {};
    }
    log_break(*at);
  }
  record.trace_seconds = stopwatch.lap();

  std::string timing = "tracing and rewriting " + duration_text(record.trace_seconds);
  try {
    const std::string remark = captured->compiled ? compile_graph(session, site, *captured, own_code) : "";
    if (captured->compiled)
      timing += ", backend " + duration_text(record.backend_seconds = stopwatch.lap()) + remark;
  } catch (const PythonError& error) {
    if (!error.matches(package::backend_error())) throw;
    causes = retreat_from(session, site, *captured->traced.trace, error.what());
    if (causes.empty()) throw;
    log_recompile(site, name, causes);
    return causes;
  }
  ++site.compile_count;
  log_timing(site, name, timing);
  if (!session.is_retired()) install(session, site, *captured, std::move(record), name);
  return {};
}

}  // namespace

void compile(Session& session, Site& site, std::span<PyObject* const> arguments) {
  // A reset() in the meantime can't drop what is added to the session after it.
  struct Tidy {
    Session& session;
    ~Tidy() {
      if (session.is_retired()) session.retire();
    }
  } const tidy = {session};
  std::vector<Difference> causes;
  do {
    causes = attempt(session, site, arguments, std::move(causes));
  } while (!causes.empty());
}

}  // namespace torchtrace
