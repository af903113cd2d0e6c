#include "frame/session.h"

#include <algorithm>

#include "frame/stubs.h"
#include "python/native_function.h"
#include "tensor/inference.h"

namespace torchtrace {
namespace {

// Never destroyed: its Refs can't be released once the interpreter has gone.
std::vector<std::shared_ptr<Session>>& sessions() {
  static auto* const all = new std::vector<std::shared_ptr<Session>>();
  return *all;
}

void retire_where(const auto& test) {
  std::vector<std::shared_ptr<Session>> chosen;
  std::ranges::copy_if(sessions(), std::back_inserter(chosen), test);
  std::erase_if(sessions(), test);
  for (const auto& session : chosen) session->retire();
}

// `address` is that of an owner that has just died.
PyObject* on_owner_death(PyObject* address, PyObject* /*reference*/) {
  return at_boundary([&] {
    auto* owner = static_cast<PyObject*>(PyLong_AsVoidPtr(address));
    retire_where([&](const auto& session) { return session->belongs_to(owner); });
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

std::shared_ptr<Session> Session::find(PyObject* owner, PyObject* options) {
  for (const auto& session : all()) {
    if (session->belongs_to(owner) && check(PyObject_RichCompareBool(session->options, options, Py_EQ)) != 0)
      return session;
  }
  auto session = std::make_shared<Session>(owner, options);
  sessions().push_back(session);
  return session;
}

std::vector<std::shared_ptr<Session>> Session::all() { return sessions(); }

void Session::reset_all() {
  retire_where([](const auto&) { return true; });
  restart_numbering();
  clear_inferences();
}

std::shared_ptr<Site> Session::entry_site(PyObject* function, PyObject* shown) {
  std::shared_ptr<Site>& site = entry_sites_[PyFunction_GET_CODE(function)];
  if (!site) {
    site = std::make_shared<Site>(Site{.subject = Subject::of(shown),
                                       .code = Ref::create(PyFunction_GET_CODE(function)),
                                       .is_closed = is_retired_});
  }
  return site;
}

std::shared_ptr<Site> Session::resume_site(Start start, const Site& from) {
  const auto found =
      std::ranges::find_if(resume_sites_, [&](const auto& site) { return site->start == start; });
  if (found != resume_sites_.end()) return *found;
  const bool is_closed = start.is_left_to_python;
  return resume_sites_.emplace_back(std::make_shared<Site>(
      Site{.start = std::move(start), .subject = from.subject, .code = from.code, .is_closed = is_closed}));
}

std::vector<std::shared_ptr<Site>> Session::sites() const {
  std::vector<std::shared_ptr<Site>> all = resume_sites_;
  for (const auto& [code, site] : entry_sites_) all.push_back(site);
  return all;
}

void Session::retire() {
  is_retired_ = true;
  for (const Ref& stub : std::exchange(stubs, {})) withdraw(stub);
  for (const auto& [code, site] : std::exchange(entry_sites_, {})) close(*site);
  for (const auto& site : std::exchange(resume_sites_, {})) close(*site);
}

}  // namespace torchtrace
