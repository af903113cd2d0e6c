#include "frame/lookup.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "frame/compile.h"
#include "frame/diagnostics.h"
#include "frame/stance.h"
#include "python/frame_hook.h"
#include "python/package.h"
#include "torch/function_modes.h"
#include "trace/effects/lifetimes.h"

namespace torchtrace {
namespace {

using Arguments = std::span<PyObject* const>;

// After this long, threads stop waiting for another's compilation, which may itself be waiting for them.
constexpr std::chrono::seconds kPatience(10);

// Checking can run the collector or let another thread in, so nothing here holds on to a position in the
// cache.
Hit look_up(Site& site, Arguments arguments, const Modes& modes, bool has_mortal) {
  std::vector<Ref> values;
  for (std::size_t index = 0; index < site.entries.size(); ++index) {
    Shared<const Entry> entry = site.entries[index];
    if (has_mortal && entry->lacks_mortals) continue;
    const auto holds = [&](const GuardSet& guards) { return guards.holds(arguments, modes, values); };
    Ref inputs =
        std::ranges::all_of(entry->preconditions, holds) ? entry->checker->check(arguments, modes) : Ref();
    if (!inputs) continue;
    if (index > 0 && index < site.entries.size()) std::swap(site.entries[index], site.entries[0]);
    return {std::move(entry), std::move(inputs)};
  }
  return {};
}

bool is_being_compiled(const Site& site) {
  return site.compiler != std::thread::id() && site.compiler_process == getpid();
}

// A backend or callback may call the very function that is being compiled.
bool is_worth_waiting_for(const Site& site) {
  return is_being_compiled(site) && site.compiler != std::this_thread::get_id() &&
         std::chrono::steady_clock::now() < site.compile_start + kPatience;
}

void pause_for_other_threads() {
  PyThreadState* thread = PyEval_SaveThread();
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
  PyEval_RestoreThread(thread);
  check(PyErr_CheckSignals());
}

// torch.export and its kin are to see the program's own operations.
bool is_under_other_tracer() { return call_python(package::is_under_other_tracer()).get() == Py_True; }

bool may_compile(const Site& site, Arguments arguments, Stance::Kind stance) {
  if (stance == Stance::Kind::EagerOnRecompile || is_under_other_tracer()) return false;
  if (stance == Stance::Kind::FailOnRecompile) throw_recompile_error(site, arguments);
  return stance != Stance::Kind::EagerThenCompile || site.history.misses.count > 0 || site.compile_count > 0;
}

Hit look_up_or_compile(Session& session, Site& site, Arguments arguments, const Modes& modes) {
  const Stance::Kind stance = current_stance().kind;
  if (stance == Stance::Kind::ForceEager) return {};
  // Asked once, since a backend may take weak references to what it is given.
  const bool has_mortal = site.stub && has_plain_mortal(arguments);
  Hit hit = look_up(site, arguments, modes, has_mortal);
  if (hit.entry || site.is_closed || !may_compile(site, arguments, stance)) return hit;
  do {  // another thread may have compiled meanwhile, or be at it
    while (is_worth_waiting_for(site)) pause_for_other_threads();
    hit = look_up(site, arguments, modes, has_mortal);
  } while (!hit.entry && is_worth_waiting_for(site));
  if (hit.entry || site.is_closed || is_being_compiled(site)) return hit;

  struct Claim {
    Site& site;
    ~Claim() { site.compiler = {}; }
  } const claim = {site};
  site.compiler = std::this_thread::get_id();
  site.compiler_process = getpid();
  site.compile_start = std::chrono::steady_clock::now();
  compile(session, site, arguments);
  return look_up(site, arguments, modes, has_mortal);
}

// What a trace could not hide from whoever is watching.
bool is_watched(const Session& session, Site& site, const Modes& modes) {
  const bool is_debugged = is_being_debugged();
  if (!is_debugged && !modes.intercepted) return false;
  if (!is_debugged && is_under_other_tracer()) return true;
  const Break at = Break::in(site, {Reason::Watched, is_debugged ? "a trace function is set"
                                                                 : "a dispatch mode or transform is active"});
  if (!is_debugged && !session.may_break) throw_graph_break_error(at);
  log_break(at);
  site.history.obstacle = at;
  return true;
}

}  // namespace

Hit find_entry(Session& session, Site& site, Arguments arguments) {
  const Modes modes = current_modes();
  const FunctionModesSuspended suspended(modes);
  if (is_watched(session, site, modes.intercepted ? current_modes() : modes)) return {};
  return look_up_or_compile(session, site, arguments, modes);
}

}  // namespace torchtrace
