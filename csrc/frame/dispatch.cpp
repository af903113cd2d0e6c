#include "frame/dispatch.h"

#include <algorithm>

#include "frame/bound_call.h"
#include "frame/diagnostics.h"
#include "frame/hook.h"
#include "frame/lookup.h"
#include "frame/policy.h"
#include "frame/recheck.h"
#include "frame/side_exit.h"
#include "frame/unwind.h"
#include "python/frame_hook.h"
#include "python/interrupts.h"
#include "python/native_function.h"
#include "rewrite/resume.h"
#include "torch/profiler.h"

namespace torchtrace {
namespace {

using Arguments = std::span<PyObject* const>;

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

struct Progress {
  Ref result;  // null if the site's frames have to run in CPython
  bool resumes = false;
  Ref failure{};       // an exception that came before any of the frames' Python had been done
  Ref continuation{};  // after a side exit: it finishes the call, given `result`
  Ref interrupt{};     // one that came during the graph, and is still to be raised
};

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

Progress run_site(const Shared<Session>& session, Site& site, Arguments arguments) {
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
Ref finish_in_python(const Shared<Session>& session, Site& site, Ref pending) {
  const Ref stub = Ref::create(tuple_items(pending)[0]);  // it owns the site
  const Ref state = steal_or_throw(PySequence_List(tuple_items(pending)[1]));
  pending = {};
  if (!site.continuation) site.continuation = make_continuation(site.start.frames);
  std::optional<CaptureScope> capture;
  if (session->is_ambient() && site.is_closed) capture.emplace(session);
  return call_python(site.continuation, state);
}

}  // namespace

Ref run_frame(const Shared<Session>& session, Site& entry_site, Arguments arguments) {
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

Ref call_optimized(const Shared<Session>& session, PyObject* function, PyObject* shown, Arguments args,
                   PyObject* keywords) {
  if (is_stack_low()) throw_python(PyExc_RecursionError, "maximum recursion depth exceeded");
  const Shared<Site> site = session->entry_site(function, shown);
  const Code& code = decode(site->code);
  const bool suspends = code.has_flag(CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR);
  if (suspends && !site->is_closed)
    give_up(*session, *site,
            Break::in(*site, {Reason::Unsupported, "a generator or coroutine as the optimized function"}));
  if (suspends) ++site->history.misses.count;
  if (BoundCall call(function, code); !suspends && call.bind(args, keywords)) {
    if (Ref result = run_frame(session, *site, call.values())) return result;
  }
  const HookScope unhooked(nullptr);
  const std::size_t positional_count = args.size() - (keywords != nullptr ? tuple_items(keywords).size() : 0);
  return steal_or_throw(PyObject_Vectorcall(function, args.data(), positional_count, keywords));
}

}  // namespace torchtrace
