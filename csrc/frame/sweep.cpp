// A member that a list_references leaves out can only cause a leak, and a wrong verdict only a recompile.
#include "frame/sweep.h"

#include "frame/stubs.h"
#include "python/native_function.h"
#include "python/reachability.h"

namespace torchtrace {
namespace {

constexpr long kOldestGeneration = 2;
constexpr std::size_t kSitesWorthASweep = 256;

using References = std::vector<const Ref*>;

// A session is wanted while its owner is, and its part for one function while that function's code is too.
struct Part {
  Shared<Session> session;
  PyObject* code;  // null for the session itself
};

void list_parts(const Shared<Session>& session, std::vector<Part>& parts, std::vector<Holding>& holdings) {
  parts.push_back({session, nullptr});
  holdings.push_back({{session->owner()}, {&session->options, &session->owner_watch()}});
  std::unordered_map<PyObject*, References> by_code;
  for (const auto& site : session->sites()) {
    site->list_references(by_code[site->subject.code]);
    if (site->stub) stub_of(site->stub).list_references(by_code[site->subject.code]);
  }
  for (const Ref& stub : session->stubs) stub_of(stub).list_references(by_code[stub_of(stub).subject.code]);
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): the verdicts are the same in any order
  for (auto& [code, references] : by_code) {
    parts.push_back({session, code});
    holdings.push_back({{session->owner(), code}, std::move(references)});
  }
}

void sweep() {
  std::vector<Part> parts;
  std::vector<Holding> holdings;
  for (const auto& session : Session::all()) list_parts(session, parts, holdings);
  const std::vector<bool> wanted = find_wanted(holdings);

  std::vector<Shared<Session>> unwanted;
  std::unordered_map<Shared<Session>, std::unordered_set<PyObject*>> unwanted_code;
  for (std::size_t index = 0; index < parts.size(); ++index) {
    const auto& [session, code] = parts[index];
    if (wanted[index]) continue;
    code == nullptr ? unwanted.push_back(session) : void(unwanted_code[session].insert(code));
  }
  for (const auto& session : unwanted) session->lose_owner();
  for (const auto& [session, codes] : unwanted_code) session->forget(codes);
}

// (phase, info), as gc.callbacks are called. What is let go at the start is freed by that very collection.
Ref on_collection(Positional args) {
  static std::size_t next_sweep = kSitesWorthASweep;
  const Ref generation = steal_or_throw(PyObject_GetItem(args[1], "generation"_py));
  if (PyLong_AsLong(generation) < kOldestGeneration && Session::site_count() < next_sweep) return none();
  remove_withdrawn_names();
  if (PyUnicode_Compare(args[0], "start"_py) != 0) return none();
  sweep();
  remove_withdrawn_names();
  next_sweep = 2 * Session::site_count() + kSitesWorthASweep;
  return none();
}

}  // namespace

void sweep_with_collector() {
  PyObject* callbacks = global<"gc", "callbacks">();
  PyObject* callback = native_function<on_collection, 2>("torchtrace_sweep");
  if (check(PySequence_Contains(callbacks, callback)) == 0) check(PyList_Append(callbacks, callback));
}

}  // namespace torchtrace
