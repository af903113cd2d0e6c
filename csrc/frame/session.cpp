#include "frame/session.h"

#include <algorithm>

#include "frame/stubs.h"
#include "frame/sweep.h"
#include "infer/inference.h"
#include "python/native_function.h"

namespace torchtrace {
namespace {

// Never destroyed: its Refs can't be released once the interpreter has gone.
std::vector<Shared<Session>>& sessions() {
  static auto* const all = new std::vector<Shared<Session>>();
  return *all;
}

// Sessions that differ only in their options, and that no optimized object or open `with` block uses. A
// program makes them without end if it writes its backend as a lambda in a loop.
constexpr std::ptrdiff_t kMostIdleSessions = 64;

std::size_t total_sites = 0;

std::vector<Shared<Session>> sessions_where(const auto& test) {
  std::vector<Shared<Session>> chosen;
  std::ranges::copy_if(sessions(), std::back_inserter(chosen), test);
  return chosen;
}

void make_room_for_session(PyObject* owner) {
  const auto is_idle = [&](const auto& session) {
    return session->belongs_to(owner) && session.use_count() == 1;
  };
  if (std::ranges::count_if(sessions(), is_idle) >= kMostIdleSessions)
    (*std::ranges::find_if(sessions(), is_idle))->retire();
}

// `address` is that of an owner that has just died.
PyObject* on_owner_death(PyObject* address, PyObject* /*reference*/) {
  return at_boundary([&] {
    auto* owner = static_cast<PyObject*>(PyLong_AsVoidPtr(address));
    for (const auto& session : sessions_where([&](const auto& each) { return each->belongs_to(owner); }))
      session->lose_owner();
    return none();
  });
}

// An owner that can't be watched is kept, so that its address stays its own.
Ref watch(PyObject* owner) {
  if (PyType_SUPPORTS_WEAKREFS(Py_TYPE(owner)) == 0) return Ref::create(owner);
  static PyMethodDef definition = {"on_owner_death", on_owner_death, METH_O, nullptr};
  const Ref callback =
      steal_or_throw(PyCFunction_New(&definition, steal_or_throw(PyLong_FromVoidPtr(owner))));
  return steal_or_throw(PyWeakref_NewRef(owner, callback));
}

// Rewritten code holds resume stubs, which hold their sites: a cycle that the collector can't see.
void close(Site& site) {
  site.is_closed = true;
  site.stub = Ref();
  std::exchange(site.entries, {});
}

}  // namespace

Session::Session(PyObject* owner, PyObject* options)
    : options(Ref::create(options)),
      may_break(attribute(options, "nopython").get() != Py_True),
      owner_(owner),
      owner_watch_(watch(owner)) {}

Shared<Session> Session::find(PyObject* owner, PyObject* options) {
  // Comparing options runs Python code, in which sessions can come and go.
  for (std::size_t index = 0; index < sessions().size(); ++index) {  // NOLINT(modernize-loop-convert)
    if (!sessions()[index]->belongs_to(owner)) continue;
    const Shared<Session> session = sessions()[index];
    if (check(PyObject_RichCompareBool(Ref(session->options), options, Py_EQ)) != 0 && !session->is_retired())
      return session;
  }
  make_room_for_session(owner);
  sweep_with_collector();
  auto session = share<Session>(owner, options);
  sessions().push_back(session);
  return session;
}

std::vector<Shared<Session>> Session::all() { return sessions(); }

void Session::reset_all() {
  for (const auto& session : all()) session->retire();
  remove_withdrawn_names();
  restart_numbering();
  clear_inferences();
}

std::size_t Session::site_count() { return total_sites; }

Shared<Site> Session::entry_site(PyObject* function, PyObject* shown) {
  PyObject* code = PyFunction_GET_CODE(function);
  // Most sessions have one, and finding a bucket takes a division.
  if (!entry_sites_.empty() && entry_sites_.begin()->first == code) return entry_sites_.begin()->second;
  if (const auto found = entry_sites_.find(code); found != entry_sites_.end()) return found->second;
  auto site =
      share<Site>(Site{.subject = Subject::of(shown), .code = Ref::create(code), .is_closed = is_retired_});
  if (is_retired_) return site;
  ++total_sites;
  return entry_sites_[code] = std::move(site);
}

Shared<Site> Session::resume_site(Start start, const Site& from) {
  const auto found =
      std::ranges::find_if(resume_sites_, [&](const auto& site) { return site->start == start; });
  if (found != resume_sites_.end()) return *found;
  const bool is_closed = start.is_left_to_python || is_retired_;
  ++total_sites;
  return resume_sites_.emplace_back(share<Site>(
      Site{.start = std::move(start), .subject = from.subject, .code = from.code, .is_closed = is_closed}));
}

std::vector<Shared<Site>> Session::sites() const {
  std::vector<Shared<Site>> all = resume_sites_;
  for (const auto& [code, site] : entry_sites_) all.push_back(site);
  return all;
}

// Letting go runs finalizers, which may use the session, so all is taken out of it first.
void Session::drop_where(const auto& has_code) {
  std::vector<Ref> dropped_stubs;
  std::vector<Shared<Site>> dropped_sites;
  const auto take = [&](const Subject& subject, const auto& item, auto& into) {
    if (has_code(subject.code)) into.push_back(item);
    return has_code(subject.code);
  };
  std::erase_if(stubs, [&](const Ref& stub) { return take(stub_of(stub).subject, stub, dropped_stubs); });
  std::erase_if(resume_sites_, [&](const auto& site) { return take(site->subject, site, dropped_sites); });
  std::erase_if(entry_sites_,
                [&](const auto& entry) { return take(entry.second->subject, entry.second, dropped_sites); });
  total_sites -= dropped_sites.size();
  for (const auto& site : dropped_sites) close(*site);
  for (const Ref& stub : dropped_stubs) withdraw(stub);
}

void Session::forget(const std::unordered_set<PyObject*>& codes) {
  drop_where([&](PyObject* code) { return codes.contains(code); });
}

void Session::lose_owner() {
  if (is_retired_ || stubs.empty() || spared == 0) return retire();
  --spared;
  owner_ = Py_Ellipsis;  // which lives for ever, and which nobody optimizes
  owner_watch_ = Ref::create(owner_);
}

void Session::retire() {
  const Shared<Session> self = shared_from_this();
  std::erase(sessions(), self);
  is_retired_ = true;
  drop_where([](PyObject* /*code*/) { return true; });
  // An optimized object may still hold the session, where the collector would not see these.
  options = Ref();
  owner_watch_ = Ref();
}

}  // namespace torchtrace
