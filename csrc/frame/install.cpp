#include "frame/install.h"

#include <algorithm>

#include "frame/backend.h"
#include "frame/diagnostics.h"
#include "python/package.h"

namespace torchtrace {
namespace {

void adopt(PyObject* parent, PyObject* child) {
  std::vector<Ref>& children = stub_of(parent).children;
  if (std::ranges::find(children, child, &Ref::get) == children.end()) children.push_back(Ref::create(child));
}

// The entry is in the cache by now, so one callback's exception must not leave other stubs unannounced.
void announce_all(std::span<const Ref> stubs) {
  std::exception_ptr first_failure;
  for (const Ref& stub : stubs) {
    try {
      announce(stub);
    } catch (const PythonError& error) {
      if (!first_failure || !error.matches(PyExc_Exception)) first_failure = std::current_exception();
    }
  }
  if (first_failure) std::rethrow_exception(first_failure);
}

// Gives the stubs their parents, and returns those that are new.
std::vector<Ref> relate_stubs(Session& session, const Site& site, const Captured& captured) {
  std::vector<Ref> fresh;
  if (captured.compiled) {
    fresh.push_back(captured.compiled);
    if (site.stub) adopt(site.stub, captured.compiled);
  }
  const Ref parent = captured.compiled ? captured.compiled : site.stub;
  for (const Way way : {kFallsThrough, kJumps, kRaises}) {
    const Ref& next = captured.exit.resume_stubs[way];
    if (!next) continue;
    Stub& stub = stub_of(next);
    if (stub.number == 0 && !stub.parent) stub.parent = parent;
    if (stub.number == 0 && way == kRaises) continue;  // few are ever reached, so it is named when it is
    if (stub.number == 0) enroll(session, fresh.emplace_back(next));
    if (parent) adopt(parent, next);
  }
  return fresh;
}

std::shared_ptr<TraceRecord> completed(TraceRecord record, const Captured& captured) {
  if (captured.compiled) record.stub = stub_of(captured.compiled).name;
  record.ending = captured.ending;
  record.raises = !captured.entry.function;
  for (const Ref& next : captured.exit.resume_stubs) {
    if (next) record.successors.emplace_back(stub_of(next).site);
  }
  return std::make_shared<TraceRecord>(std::move(record));
}

}  // namespace

void install(Session& session, Site& site, Captured& captured, TraceRecord record,
             const std::string& function_name) {
  const Trace& trace = *captured.traced.trace;
  Entry& entry = captured.entry;
  entry.checker = std::make_unique<Checker>(finished_guards(captured), std::move(captured.wanted));
  entry.compiled = captured.compiled;
  entry.settings = trace.settings;
  entry.lacks_mortals = trace.is_resumed && trace.mortals.empty();
  entry.needs_recheck = trace.updates.are_any;
  Stub* stub = captured.compiled ? &stub_of(captured.compiled) : nullptr;
  if (stub != nullptr) {
    stub->outline = std::move(captured.outline);
    stub->guards = entry.guards;
    site.has_graph = true;
  }
  const std::vector<Ref> fresh = relate_stubs(session, site, captured);
  entry.record = site.history.traces.emplace_back(completed(std::move(record), captured));
  const auto installed = share<const Entry>(std::move(entry));
  site.entries.insert(site.entries.begin(), installed);
  installed->record->entry = installed;
  announce_all(fresh);
  log_compilation(site, function_name, *installed, stub, captured.outline.get());
  if (stub != nullptr && is_dumping()) call_python(package::save_stub(), captured.compiled);
}

}  // namespace torchtrace
