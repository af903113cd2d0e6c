#include "frame/stubs.h"

#include "fx/fx.h"
#include "log/log.h"
#include "python/package.h"

namespace torchtrace {
namespace {

int last_stub_number = 0;
int last_graph_number = 0;

// (globals, name). Never destroyed: its Refs can't be released once the interpreter has gone.
std::vector<std::pair<Ref, Ref>>& withdrawn_names() {
  static auto* const names = new std::vector<std::pair<Ref, Ref>>();
  return *names;
}

std::string place_of(const Stub& stub) {
  const std::string path = str_of(stub.filename);
  return path.substr(path.find_last_of('/') + 1) + ":" + std::to_string(stub.line);
}

std::string association(const Stub& stub) {
  const std::string parent = stub.parent ? stub_of(stub.parent).name : "";
  if (stub.kind == Stub::Kind::Resume) {
    return stub.name + " continues " + str_of(stub.function) + " at " + place_of(stub) +
           (parent.empty() ? "" : " after " + parent) + " (" + stub.reason + "); " +
           (stub.site->is_closed ? "runs in CPython" : "no graph yet");
  }
  const int count = stub.graph.operation_count();
  return stub.name + " = graph " + std::to_string(stub.graph_number) + " (" + std::to_string(count) +
         (count == 1 ? " op" : " ops") + ") of " + (parent.empty() ? str_of(stub.function) : parent) + ", " +
         place_of(stub);
}

void log_stub(const Stub& stub) {
  if (!log::enabled(log::Topic::Stubs)) return;
  log::Field parent = {"parent", {}};
  if (stub.parent) parent.value = stub_of(stub.parent).name;
  log::write(log::Topic::Stubs, association(stub),
             {{"name", stub.name},
              {"kind", stub.kind == Stub::Kind::Resume ? "resume" : "compiled"},
              parent,
              {"function", str_of(stub.function)},
              {"filename", str_of(stub.filename)},
              {"lineno", std::int64_t{stub.line}}});
}

}  // namespace

PyObject* graph_module_of(Stub& stub, std::span<PyObject* const> examples) {
  if (!stub.graph_module) {
    const Ref module = to_fx(stub.graph, examples);
    check(PyObject_SetItem(attribute(module, "meta"), "stub"_py, make_str(stub.name)));
    if (!stub.graph_module) stub.graph_module = module;  // another thread may have been quicker
  }
  return stub.graph_module;
}

void enroll(Session& session, PyObject* object) {
  Stub& stub = stub_of(object);
  stub.number = ++last_stub_number;
  if (stub.kind == Stub::Kind::Compiled) {
    stub.graph_number = ++last_graph_number;
    stub.name = "__compiled_fn_" + std::to_string(stub.number);
  } else {
    stub.name = "__resume_at_" + std::to_string(stub.site->start.frames.back().instruction().offset) + "_" +
                std::to_string(stub.number);
  }
  session.stubs.push_back(Ref::create(object));
}

void announce(PyObject* object) {
  remove_withdrawn_names();
  const Stub& stub = stub_of(object);
  // If the name is taken, that is by torch.compile, whose code calls it.
  if (stub.subject.globals && PyDict_SetDefault(stub.subject.globals, make_str(stub.name), object) == nullptr)
    throw PythonError();
  log_stub(stub);
  call_python(package::notify_of_stub(), object);
}

void withdraw(PyObject* object) {
  Stub& stub = stub_of(object);
  const Ref name = make_str(stub.name);
  const Ref globals = std::exchange(stub.subject.globals, Ref());
  if (globals && PyDict_GetItem(globals, name) == object) {
    withdrawn_names().emplace_back(globals, name);
    check(PyDict_SetItem(globals, name, Py_None));
  }
  stub.parent = Ref();
  if (stub.outline) stub.outline->detach();
  std::exchange(stub.children, {});
}

void remove_withdrawn_names() {
  for (const auto& [globals, name] : std::exchange(withdrawn_names(), {})) {
    if (PyDict_GetItem(globals, name) == Py_None) check(PyDict_DelItem(globals, name));
  }
}

void restart_numbering() { last_stub_number = last_graph_number = 0; }

}  // namespace torchtrace
