#include "frame/hook.h"

#include <algorithm>

#include "frame/constructors.h"
#include "frame/dispatch.h"
#include "frame/interest.h"
#include "frame/reach.h"
#include "python/argument_list.h"
#include "python/finalization.h"
#include "python/frame_hook.h"

namespace torchtrace {
namespace {

using Arguments = std::span<PyObject* const>;

// The sessions that the hook captures for on this thread, innermost last.
struct Capture {
  Shared<Session> session;
  Ref block_options;  // of a `with` block; null for the instruction at a break
  FrameHandler previous;
  Reach* reach = nullptr;  // instead of a session
};
thread_local std::vector<Capture>* captures = nullptr;  // allocated only while there are any
thread_local PyObject* skipped_functions = nullptr;     // a tuple, during call_skipping

std::optional<Ref> on_frame(PyObject* function, Arguments parameters);

void push_capture(Shared<Session> session, PyObject* block_options, Reach* reach = nullptr) {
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

// Null if nothing is to be captured. A `with` block outlives reset(), with a new session.
Shared<Session> capturing_session() {
  // A block may have ended under a HookScope, which then put its handler back.
  if (captures == nullptr || is_finalizing()) {
    set_frame_handler(nullptr);
    return nullptr;
  }
  if (!captures->back().session->is_retired()) return captures->back().session;
  const Ref options = captures->back().block_options;
  if (!options) return nullptr;
  const HookScope unhooked(nullptr);
  Shared<Session> session = Session::find(Py_None, options);
  if (captures != nullptr && captures->back().block_options.get() == options.get())
    captures->back().session = session;
  return session;
}

std::optional<Ref> run_hooked(const Shared<Session>& session, Site& site, PyObject* function,
                              Arguments parameters) {
  Ref result = run_frame(session, site, ArgumentList({&function, 1}, parameters).items());
  return result ? std::optional(std::move(result)) : std::nullopt;
}

std::optional<Ref> on_frame_of_method(Reach& reach, PyObject* function, Arguments parameters) {
  const Reach::Target* target = reach.target_of(function, parameters);
  if (target == nullptr) return std::nullopt;
  const Shared<Session> session = target->session;
  const Shared<Site> site = session->entry_site(function, target->shown);
  if (std::optional<Ref> result = run_hooked(session, *site, function, parameters)) return result;
  // Or its `forward` and each of its parts would be tried in turn.
  return call_uncaptured(function, parameters);
}

std::optional<Ref> on_frame(PyObject* function, Arguments parameters) {
  if (skipped_functions != nullptr && std::ranges::count(tuple_items(skipped_functions), function) > 0)
    return std::nullopt;
  if (captures != nullptr && captures->back().reach != nullptr && !is_finalizing())
    return on_frame_of_method(*captures->back().reach, function, parameters);
  const Shared<Session> session = capturing_session();
  if (!session) return std::nullopt;
  const Shared<Site> site = session->entry_site(function, function);
  if (is_module_constructor(function, parameters)) return call_uncaptured(function, parameters);
  if (!is_interesting(*site, function, parameters)) {
    if (site->interest != Site::Interest::NorInItsCallees) return std::nullopt;
    const HookScope unhooked(nullptr);
    return steal_or_throw(PyObject_Call(function, parameters[0], parameters[1]));
  }
  return run_hooked(session, *site, function, parameters);
}

}  // namespace

CaptureScope::CaptureScope(const Shared<Session>& session) { push_capture(session, nullptr); }

CaptureScope::~CaptureScope() { pop_capture(nullptr); }

Ref call_reaching(PyObject* module, PyObject* options, PyObject* function, PyObject* args,
                  PyObject* keywords) {
  Reach reach(module, options);
  push_capture(nullptr, nullptr, &reach);
  struct Pop {
    ~Pop() { pop_capture(nullptr); }
  } const pop;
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
