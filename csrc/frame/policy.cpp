#include "frame/policy.h"

#include "python/package.h"
#include "torch/function_modes.h"

namespace torchtrace {
namespace {

// A function that the hook picked up, and that has had no tensor work this many times, is left alone.
constexpr int kFruitlessCompiles = 4;

}  // namespace

Limits read_limits() {
  const auto read = [](const char* name) { return PyLong_AsLongLong(attribute(package::config(), name)); };
  return {read("recompile_limit"), read("instruction_limit"), read("node_limit"), read("inline_depth_limit")};
}

std::vector<Difference> learn_from_miss(Site& site, std::span<PyObject* const> arguments,
                                        const std::function<bool(const Entry&)>& is_comparable) {
  std::vector<Difference> nearest;
  for (const auto& entry : std::vector(site.entries)) {
    auto found = differences(*entry->guards, arguments, FunctionModesSuspended::modes_of_call());
    for (const Difference& difference : found)
      site.varying.insert(difference.varied.begin(), difference.varied.end());
    if (!is_comparable(*entry)) continue;
    if (nearest.empty() || (!found.empty() && found.size() < nearest.size())) nearest = std::move(found);
  }
  std::erase_if(site.entries, [](const auto& entry) { return entry->guards->is_stale(); });
  return nearest;
}

TraceSettings settings_for(const Session& session, const Site& site, PyObject* options) {
  const auto is_set = [&](const char* name) { return attribute(options, name).get() == Py_True; };
  const Ref dynamic = site.stays_static ? make_bool(false) : attribute(options, "dynamic");
  TraceSettings settings;
  settings.options = options;
  settings.limits = read_limits();
  settings.may_break = session.may_break;
  settings.reads_data = !site.reads_no_data && is_set("reads_data");
  settings.makes_guesses = !site.has_guessed_wrong;
  settings.says_where_it_stops = is_set("says_where_it_stops");
  settings.follows_tallies = settings.captures_steps = is_set("captures_steps");
  settings.fuses = is_set("fuses");
  settings.varying = site.varying;
  settings.numbers_vary = dynamic.get() == Py_True    ? Variation::Always
                          : dynamic.get() == Py_False ? Variation::Never
                                                      : Variation::OnceSeen;
  return settings;
}

void close_if_exhausted(const Session& session, Site& site, const Limits& limits,
                        std::span<const Difference> nearest) {
  if (site.interest != Site::Interest::Unknown && !site.has_graph &&
      site.compile_count >= kFruitlessCompiles) {
    site.is_closed = true;
  } else if (site.compile_count >= limits.recompiles) {
    const std::string cause = nearest.empty() ? "" : "; last, " + to_string(nearest.front());
    const std::string limit = "recompile_limit (" + std::to_string(limits.recompiles) + ")";
    give_up(session, site, Break::in(site, {Reason::Limit, limit + cause}));
  }
}

std::vector<Difference> retreat_from(const Session& session, Site& site, const Trace& trace,
                                     const std::string& failure) {
  const bool reads_data = trace.recording.reads_data && session.may_break;
  const bool is_more_general_than_asked =
      trace.recording.is_generalised && trace.settings.numbers_vary == Variation::OnceSeen;
  if (!reads_data && !is_more_general_than_asked) return {};
  site.stays_static |= !reads_data;
  site.reads_no_data = session.may_break;
  if (reads_data)
    return {{"the backend", "given a graph that reads data", "given several, after " + failure}};
  return {{"the backend", "given a generalised graph", "given static ones, after " + failure}};
}

void give_up(const Session& session, Site& site, const Break& at) {
  if (!session.may_break) throw_graph_break_error(at);
  site.is_closed = true;
  site.history.obstacle = at;
  log_break(at);
  if (at.cause.reason == Reason::Limit) warn_of_limit(at);
}

}  // namespace torchtrace
