// The sites' histories as Python data, from which torchtrace._report makes a report.
#include <algorithm>

#include "bindings/bindings.h"
#include "frame/stubs.h"
#include "python/collector.h"
#include "python/native_function.h"
#include "python/plain_data.h"

namespace torchtrace {
namespace {

Ref line_data(const SourceLine& line) {
  return dict_with(
      {{"function", line.function}, {"filename", line.filename}, {"lineno", make_int(line.line)}});
}

Ref break_data(const std::optional<Break>& at) {
  if (!at) return none();
  return dict_with({{"reason", make_str(at->cause.text())},
                    {"hint", make_str(hint_for(at->cause.reason))},
                    {"stack", list_of(at->stack, line_data)}});
}

Ref visits_data(const Visits& visits) {
  return dict_with({{"count", make_int(visits.count)},
                    {"last_call", make_int(visits.last_call)},
                    {"order", make_int(visits.order)}});
}

Ref difference_data(const Difference& difference) {
  return dict_with({{"guard", make_str(difference.subject)},
                    {"old", make_str(difference.expected)},
                    {"new", make_str(difference.found)}});
}

Ref stub_of_site(const Weak<const Site>& site) {
  const auto alive = site.lock();
  return alive && alive->stub ? alive->stub : none();
}

Ref trace_data(const std::shared_ptr<TraceRecord>& trace) {
  const auto entry = trace->entry.lock();
  return dict_with({{"function", line_data(trace->function)},
                    {"is_recompile", make_bool(trace->is_recompile)},
                    {"differences", list_of(trace->differences, difference_data)},
                    {"stub", make_str(trace->stub)},
                    {"ending", break_data(trace->ending)},
                    {"successors", list_of(trace->successors, stub_of_site)},
                    {"raises", make_bool(trace->raises)},
                    {"rewritten", entry && entry->function ? attribute(entry->function, "__code__") : none()},
                    {"trace_seconds", steal_or_throw(PyFloat_FromDouble(trace->trace_seconds))},
                    {"backend_seconds", steal_or_throw(PyFloat_FromDouble(trace->backend_seconds))},
                    {"visits", visits_data(trace->visits)}});
}

Ref site_data(const Shared<Site>& site) {
  const std::vector<FrameShape>& frames = site->start.frames;
  return dict_with({{"stub", site->stub},
                    {"code", frames.empty() ? site->subject.code : frames.back().code},
                    {"offset", frames.empty() ? none() : make_int(frames.back().instruction().offset)},
                    {"traces", list_of(site->history.traces, trace_data)},
                    {"misses", visits_data(site->history.misses)},
                    {"obstacle", break_data(site->history.obstacle)}});
}

// history() has all sessions. history(owner) has the owner's, and those of `with optimize(...)`.
Ref history(Positional args) {
  const CollectorPause pause;  // so no Python code runs, and nothing changes meanwhile
  std::vector<Ref> found;
  for (const auto& session : Session::all()) {
    if (!args.empty() && !session->belongs_to(args[0]) && !session->is_ambient()) continue;
    std::vector<Shared<Site>> sites = session->sites();
    std::erase_if(sites, [](const auto& site) {
      return !site->stub && site->history.traces.empty() && !site->history.obstacle;
    });
    found.push_back(dict_with({{"is_ambient", make_bool(session->is_ambient())},
                               {"sites", list_of(sites, site_data)},
                               {"stubs", make_list(session->stubs)}}));
  }
  return make_list(found);
}

const Binding binding([](PyObject* module) { add_function<history, 0>(module, "history"); });

}  // namespace
}  // namespace torchtrace
