// Stubs, the objects that rewritten code calls, and the record of which is which graph.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "frame/graph_call.h"
#include "frame/outline.h"
#include "frame/session.h"

namespace torchtrace {

struct Stub {
  enum class Kind : std::uint8_t { Compiled, Resume };
  Kind kind = Kind::Compiled;
  int number = 0;  // none until it is named
  std::string name;
  Subject subject;
  Ref function;
  Ref filename;
  int line = 0;
  Ref parent;
  std::vector<Ref> children;
  long long calls = 0;

  // Of a compiled stub.
  int graph_number = 0;
  Graph graph;
  Ref graph_module;  // made when somebody asks
  std::shared_ptr<const GuardSet> guards;
  std::optional<GraphCall> call;
  Ref compiled;
  std::unique_ptr<Outline> outline;
  bool returns_extras = false;  // see Exit
  long long timed_calls = 0;
  std::unique_ptr<std::atomic<double>> seconds = std::make_unique<std::atomic<double>>();  // of those

  // Of a resume stub.
  Shared<Site> site;
  std::string reason;

  // These count as the cache's, whoever else has the stub: the globals must keep no model alive.
  void list_references(std::vector<const Ref*>& into) const {
    into.insert(into.end(), {&subject.code, &subject.globals, &graph_module, &compiled});
    if (outline) outline->list_references(into);
    if (guards) guards->list_references(into);
    torchtrace::list_references(graph, into);
  }
};

// torchtrace.Stub
PyTypeObject* stub_type();
Ref make_stub(Stub stub);
Stub& stub_of(PyObject* object);
// Of `examples`, the graph's inputs, it keeps the numbers.
PyObject* graph_module_of(Stub& stub, std::span<PyObject* const> examples = {});

// Of a compiled stub; None if it has none.
Ref source_of(const Stub& stub);
Ref plan_of(Stub& stub);

// Gives a stub the next number, and makes it one of the session's.
void enroll(Session& session, PyObject* stub);
// Puts it in its function's globals, logs it, and tells those who asked.
void announce(PyObject* stub);
// Removes it from the globals and from its relatives. Its name stays, bound to None, since its function may
// be dying in a loop that deletes each global in turn.
void withdraw(PyObject* stub);
void remove_withdrawn_names();
void restart_numbering();

}  // namespace torchtrace
