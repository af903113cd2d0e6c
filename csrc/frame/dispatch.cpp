#include "frame/dispatch.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "frame/compile.h"
#include "frame/constructors.h"
#include "frame/diagnostics.h"
#include "frame/interest.h"
#include "frame/reach.h"
#include "frame/recheck.h"
#include "frame/side_exit.h"
#include "frame/stance.h"
#include "frame/unwind.h"
#include "python/finalization.h"
#include "python/frame_hook.h"
#include "python/interrupts.h"
#include "python/native_function.h"
#include "python/parameters.h"
#include "rewrite/resume.h"
#include "torch/function_modes.h"
#include "torch/profiler.h"
#include "trace/effects/lifetimes.h"

namespace torchtrace {
namespace {

using Arguments = std::span<PyObject* const>;

// After this long, threads stop waiting for another's compilation, which may itself be waiting for them.
constexpr std::chrono::seconds kPatience(10);

// The sessions that the hook captures for on this thread, innermost last.
struct Capture {
  std::shared_ptr<Session> session;
  Ref block_options;  // of a `with` block; null for the instruction at a break
  FrameHandler previous;
  Reach* reach = nullptr;  // instead of a session
};
thread_local std::vector<Capture>* captures = nullptr;  // allocated only while there are any
thread_local PyObject* skipped_functions = nullptr;     // a tuple, during call_skipping

std::optional<Ref> on_frame(PyObject* function, Arguments parameters);

void push_capture(std::shared_ptr<Session> session, PyObject* block_options, Reach* reach = nullptr) {
  if (captures == nullptr) captures = new std::vector<Capture>();
  captures->push_back({std::move(session), Ref::create(block_options), set_frame_handler(on_frame), reach});
}

// Blocks need not end in order: one in a generator ends whenever that is closed.
void pop_capture(PyObject* block_options) {
  if (captures == nullptr) return;
  const auto found = std::find_if(captures->rbegin(), captures->rend(), [&](const Capture& capture) {
    return capture.block_options.get() == block_options;
  });
  if (found == captures->rend()) return;
  const Capture ended = std::move(*found);
  const auto inner = captures->erase(std::prev(found.base()));
  if (inner != captures->end()) {
    inner->previous = ended.previous;
    return;
  }
  if (captures->empty()) delete std::exchange(captures, nullptr);
  set_frame_handler(ended.previous);
}

class CaptureScope {
 public:
  explicit CaptureScope(const std::shared_ptr<Session>& session) { push_capture(session, nullptr); }
  explicit CaptureScope(Reach& reach) { push_capture(nullptr, nullptr, &reach); }
  CaptureScope(const CaptureScope&) = delete;
  CaptureScope& operator=(const CaptureScope&) = delete;
  ~CaptureScope() { pop_capture(nullptr); }
};

// Under torch.compile, Dynamo would trace our rewritten code and the backend's, and fail on the stubs in it.
class DynamoPause {
 public:
  DynamoPause() {
    if (has_foreign_hook()) callback_ = call_python(switch_function(), none());
  }
  DynamoPause(const DynamoPause&) = delete;
  DynamoPause& operator=(const DynamoPause&) = delete;
  ~DynamoPause() {
    if (callback_) Py_XDECREF(PyObject_CallOneArg(switch_function(), callback_));
  }

 private:
  static PyObject* switch_function() { return global<"torch._C", "_dynamo.eval_frame.set_eval_frame">(); }

  Ref callback_;
};

struct Hit {
  std::shared_ptr<const Entry> entry;
  Ref inputs;  // for its function
};

// Checking can run the collector or let another thread in, so nothing here holds on to a position in the
// cache.
Hit look_up(Site& site, Arguments arguments, const Modes& modes, bool has_mortal) {
  std::vector<Ref> values;
  for (std::size_t index = 0; index < site.entries.size(); ++index) {
    std::shared_ptr<const Entry> entry = site.entries[index];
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
bool is_under_other_tracer() {
  return call_python(global<"torchtrace._capture.stances", "is_under_other_tracer">()).get() == Py_True;
}

bool may_compile(const Site& site, Arguments arguments, Stance::Kind stance) {
  if (stance == Stance::Kind::EagerOnRecompile || is_under_other_tracer()) return false;
  if (stance == Stance::Kind::FailOnRecompile) throw_recompile_error(site, arguments);
  return stance != Stance::Kind::EagerAtFirst || site.history.misses.count > 0 || site.compile_count > 0;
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

struct Progress {
  Ref result;  // null if the site's frames have to run in CPython
  bool resumes = false;
  Ref failure{};       // an exception that came before any of the frames' Python had been done
  Ref continuation{};  // after a side exit: it finishes the call, given `result`
  Ref interrupt{};     // one that came during the graph, and is still to be raised
};

Hit find_entry(Session& session, Site& site, Arguments arguments) {
  const Modes modes = current_modes();
  const FunctionModesSuspended suspended(modes);
  if (is_watched(session, site, modes.intercepted ? current_modes() : modes)) return {};
  return look_up_or_compile(session, site, arguments, modes);
}

// A resume stub that leads to a handler is named when it is first reached.
void count_arrival(Session& session, PyObject* object) {
  Stub& stub = stub_of(object);
  ++stub.calls;
  if (stub.number != 0 || session.is_retired()) return;
  enroll(session, object);
  if (stub.parent) stub_of(stub.parent).children.push_back(Ref::create(object));
  announce(object);
}

Progress recover(const Session& session, const Site& site, const Entry& entry, Arguments arguments,
                 GraphFailure& failure) {
  if (failure.remedy == GraphFailure::Remedy::RunInPython) return {};
  if (failure.remedy == GraphFailure::Remedy::SideExit) {
    if (auto rest =
            take_side_exit(site, entry, session.options ? session.options : none(), arguments, failure))
      return {.result = std::move(rest->state), .continuation = std::move(rest->continuation)};
  }
  return {.failure = failure.exception};
}

Progress run_site(const std::shared_ptr<Session>& session, Site& site, Arguments arguments) {
  Hit hit;
  try {
    hit = find_entry(*session, site, arguments);
  } catch (const PythonError& error) {
    return {.failure = Ref::create(error.exception())};
  }
  (hit.entry ? hit.entry->record->visits : site.history.misses).add();
  if (!hit.entry || !hit.entry->function) return {};

  // The instruction at a break may call Python functions, which are captured on their own.
  std::optional<CaptureScope> capture;
  if (hit.entry->resumes) capture.emplace(session);
  take_graph_failure();
  InterruptHolder interrupts;
  std::optional<Recheck> recheck;
  if (hit.entry->needs_recheck) recheck.emplace(*hit.entry, arguments, hit.inputs);
  std::unique_ptr<GraphFailure> failure;
  try {
    PyObject* inputs = hit.inputs;
    Ref result = call_unhooked(hit.entry->function, &inputs, 1, nullptr);
    if (!hit.entry->resumes) InterruptHolder::raise_held();
    return {.result = std::move(result), .resumes = hit.entry->resumes, .interrupt = interrupts.take()};
  } catch (const PythonError&) {
    failure = take_graph_failure();
    InterruptHolder::raise_held();
    if (!failure) throw;
  }
  capture.reset();
  recheck.reset();
  if (failure->has_guessed_wrong && session->may_break) {
    site.has_guessed_wrong = true;
    std::erase(site.entries, hit.entry);
  }
  return recover(*session, site, *hit.entry, arguments, *failure);
}

// The frames become the only owners of their values, which then die where they would in eager.
Ref finish_in_python(const std::shared_ptr<Session>& session, Site& site, Ref pending) {
  const Ref stub = Ref::create(tuple_items(pending)[0]);  // it owns the site
  const Ref state = steal_or_throw(PySequence_List(tuple_items(pending)[1]));
  pending = {};
  if (!site.continuation) site.continuation = make_continuation(site.start.frames);
  std::optional<CaptureScope> capture;
  if (session->is_ambient() && site.is_closed) capture.emplace(session);
  return call_python(site.continuation, state);
}

// `arguments` are the function and its bound parameters. Null if the frame is to run in CPython.
Ref run_frame(const std::shared_ptr<Session>& session, Site& entry_site, Arguments arguments) {
  const HookScope unhooked(nullptr);
  const DynamoPause pause;
  const CallScope call(*session);
  Progress progress = run_site(session, entry_site, arguments);
  if (progress.failure) throw PythonError(progress.failure);
  while (progress.resumes) {
    Ref pending = std::move(progress.result);
    PyObject* stub = tuple_items(pending)[0];
    PyObject* state = tuple_items(pending)[1];
    Site& site = *stub_of(stub).site;
    if (progress.interrupt) return unwind(site.start, state, progress.interrupt);
    try {
      count_arrival(*session, stub);
    } catch (const PythonError& error) {
      return unwind(site.start, state, Ref::create(error.exception()));
    }
    const ProfilerRange range(stub_of(stub).name);
    progress = run_site(session, site, tuple_items(state));
    if (progress.failure) return unwind(site.start, state, progress.failure);
    if (!progress.result) return finish_in_python(session, site, std::move(pending));
  }
  return progress.continuation ? call_python(progress.continuation, progress.result)
                               : std::move(progress.result);
}

// Null if nothing is to be captured. A `with` block outlives reset(), with a new session.
std::shared_ptr<Session> capturing_session() {
  // A block may have ended under a HookScope, which then put its handler back.
  if (captures == nullptr || is_finalizing()) {
    set_frame_handler(nullptr);
    return nullptr;
  }
  if (!captures->back().session->is_retired()) return captures->back().session;
  const Ref options = captures->back().block_options;
  if (!options) return nullptr;
  const HookScope unhooked(nullptr);
  std::shared_ptr<Session> session = Session::find(Py_None, options);
  if (captures != nullptr && captures->back().block_options.get() == options.get())
    captures->back().session = session;
  return session;
}

std::optional<Ref> run_hooked(const std::shared_ptr<Session>& session, Site& site, PyObject* function,
                              Arguments parameters) {
  std::vector<PyObject*> arguments = {function};
  arguments.insert(arguments.end(), parameters.begin(), parameters.end());
  Ref result = run_frame(session, site, arguments);
  return result ? std::optional(std::move(result)) : std::nullopt;
}

std::optional<Ref> on_frame_of_method(Reach& reach, PyObject* function, Arguments parameters) {
  const Reach::Target* target = reach.target_of(function, parameters);
  if (target == nullptr) return std::nullopt;
  const std::shared_ptr<Session> session = target->session;
  const std::shared_ptr<Site> site = session->entry_site(function, target->shown);
  if (std::optional<Ref> result = run_hooked(session, *site, function, parameters)) return result;
  return call_uncaptured(function,
                         parameters);  // or its `forward` and each of its parts would be tried in turn
}

std::optional<Ref> on_frame(PyObject* function, Arguments parameters) {
  if (skipped_functions != nullptr && std::ranges::count(tuple_items(skipped_functions), function) > 0)
    return std::nullopt;
  if (captures != nullptr && captures->back().reach != nullptr && !is_finalizing())
    return on_frame_of_method(*captures->back().reach, function, parameters);
  const std::shared_ptr<Session> session = capturing_session();
  if (!session) return std::nullopt;
  const std::shared_ptr<Site> site = session->entry_site(function, function);
  if (is_module_constructor(function, parameters)) return call_uncaptured(function, parameters);
  if (!is_interesting(*site, function, parameters)) {
    if (site->interest != Site::Interest::NorInItsCallees) return std::nullopt;
    const HookScope unhooked(nullptr);
    return steal_or_throw(PyObject_Call(function, parameters[0], parameters[1]));
  }
  return run_hooked(session, *site, function, parameters);
}

// A function and its parameters, as CPython would bind them.
class BoundCall {
 public:
  // False if the arguments don't fit.
  bool bind(PyObject* function, Arguments args, PyObject* keywords) {
    const Code& code = decode(PyFunction_GET_CODE(function));
    const auto names = keywords != nullptr ? tuple_items(keywords) : Arguments();
    const int positional_count = static_cast<int>(args.size() - names.size());
    values_.reserve(code.parameter_count() + 1);
    values_.push_back(function);
    if (names.empty() && positional_count == code.parameter_count() &&
        positional_count == code.object->co_argcount) {
      values_.insert(values_.end(), args.begin(), args.end());
      return true;
    }
    const auto match = match_parameters(code.object, code.local_names, positional_count, names);
    if (!match) return false;
    for (const int argument : match->named) {
      PyObject* value = argument != ParameterMatch::kNotGiven ? args[argument] : default_for(function, code);
      if (value == nullptr) return false;
      values_.push_back(value);
    }
    if (code.has_flag(CO_VARARGS)) {
      const int named = std::min(code.object->co_argcount, positional_count);
      values_.push_back(owned_.emplace_back(tuple_of(args.first(positional_count).subspan(named))));
    }
    if (code.has_flag(CO_VARKEYWORDS)) {
      values_.push_back(owned_.emplace_back(steal_or_throw(PyDict_New())));
      for (const int argument : match->extra_keywords)
        check(PyDict_SetItem(values_.back(), names[argument - positional_count], args[argument]));
    }
    return true;
  }

  Arguments values() const { return values_; }

 private:
  // For the parameter that is next.
  PyObject* default_for(PyObject* function, const Code& code) {
    const Py_ssize_t parameter = std::ssize(values_) - 1;
    const Py_ssize_t from_end = code.object->co_argcount - parameter;
    PyObject* defaults =
        from_end > 0 ? PyFunction_GET_DEFAULTS(function) : PyFunction_GET_KW_DEFAULTS(function);
    if (defaults == nullptr || (from_end > 0 && from_end > PyTuple_GET_SIZE(defaults))) return nullptr;
    return owned_.emplace_back(Ref::create(from_end > 0
                                               ? tuple_items(defaults).last(from_end)[0]
                                               : PyDict_GetItem(defaults, code.local_names[parameter])));
  }

  std::vector<PyObject*> values_;
  std::vector<Ref> owned_;
};

}  // namespace

Ref call_optimized(const std::shared_ptr<Session>& session, PyObject* function, PyObject* shown,
                   Arguments args, PyObject* keywords) {
  if (is_stack_low()) throw_python(PyExc_RecursionError, "maximum recursion depth exceeded");
  const std::shared_ptr<Site> site = session->entry_site(function, shown);
  const bool suspends = decode(site->code).has_flag(CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR);
  if (suspends && !site->is_closed)
    give_up(*session, *site,
            Break::in(*site, {Reason::Unsupported, "a generator or coroutine as the optimized function"}));
  if (suspends) ++site->history.misses.count;
  if (BoundCall call; !suspends && call.bind(function, args, keywords)) {
    if (Ref result = run_frame(session, *site, call.values())) return result;
  }
  const HookScope unhooked(nullptr);
  const std::size_t positional_count = args.size() - (keywords != nullptr ? tuple_items(keywords).size() : 0);
  return steal_or_throw(PyObject_Vectorcall(function, args.data(), positional_count, keywords));
}

Ref call_reaching(PyObject* module, PyObject* options, PyObject* function, PyObject* args,
                  PyObject* keywords) {
  Reach reach(module, options);
  const CaptureScope capture(reach);
  return steal_or_throw(PyObject_Call(function, args, keywords));
}

Ref call_skipping(PyObject* skipped, PyObject* function, PyObject* args, PyObject* keywords) {
  PyObject* outer = std::exchange(skipped_functions, skipped);
  PyObject* result = PyObject_Call(function, args, keywords);
  skipped_functions = outer;
  return steal_or_throw(result);
}

void begin_capture(PyObject* options) { push_capture(Session::find(Py_None, options), options); }

void end_capture(PyObject* options) { pop_capture(options); }

}  // namespace torchtrace
