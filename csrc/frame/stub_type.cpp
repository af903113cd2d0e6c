// torchtrace.Stub: what rewritten code calls is also the user's live view of it.
#include "frame/stubs.h"
#include "frame/traceback.h"
#include "guards/explain.h"
#include "python/box.h"
#include "python/frame_hook.h"
#include "python/package.h"
#include "runtime/callable.h"
#include "torch/profiler.h"

namespace torchtrace {
namespace {

bool is_compiled(const Stub& stub) { return stub.kind == Stub::Kind::Compiled; }

// A backend may have edited a copy of the graph, which only shows in what its callable returns.
void check_outputs(const Stub& stub, PyObject* outputs) {
  const Py_ssize_t expected = std::ssize(stub.graph.nodes().back().args[0].items);
  const Py_ssize_t count = PyTuple_Check(outputs) || PyList_Check(outputs) ? Py_SIZE(outputs) : -1;
  if (count == expected || (count > expected && stub.returns_extras)) return;
  throw PythonError(call_python(package::wrong_outputs(), make_str(stub.name), outputs, make_int(expected)));
}

Ref run_graph(Stub& stub, std::span<PyObject* const> inputs) {
  const ProfilerRange range(stub.name);
  const GraphTimer timer(*stub.seconds);
  stub.timed_calls += timer.is_running() ? 1 : 0;
  try {
    return stub.call->run(stub.compiled, stub.graph, inputs);
  } catch (const PythonError& error) {
    add_to_traceback(error.exception(), stub.name, stub.filename, stub.line);
    throw;
  }
}

// A resume stub hands itself back to the loop in dispatch.cpp, so that a break in a long loop uses no stack.
Ref call_stub(PyObject* self, Positional inputs) {
  Stub& stub = stub_of(self);
  const std::size_t expected = is_compiled(stub) ? stub.call->input_count() : 1;
  if (inputs.size() != expected || (is_compiled(stub) && !stub.compiled)) {
    throw_python(PyExc_TypeError, stub.name + " takes " + std::to_string(expected) +
                                      " positional arguments, once it is compiled");
  }
  if (!is_compiled(stub)) return make_tuple({Ref::create(self), Ref::create(inputs[0])});
  ++stub.calls;
  const HookScope unhooked(nullptr);
  Ref outputs = run_graph(stub, inputs);
  check_outputs(stub, outputs);
  return outputs;
}

Ref or_none(const Ref& object) { return object ? object : none(); }

Ref graphs_of(Stub& stub) {
  if (is_compiled(stub)) return make_list({{Ref::create(graph_module_of(stub))}});
  std::vector<Ref> graphs;
  for (const Ref& child : std::vector(stub.children)) {
    if (is_compiled(stub_of(child))) graphs.push_back(Ref::create(graph_module_of(stub_of(child))));
  }
  return make_list(graphs);
}

Ref guards_of(Stub& stub) {
  std::vector<Ref> lines;
  for (const std::string& line : stub.guards ? conditions(*stub.guards) : std::vector<std::string>())
    lines.push_back(make_str(line));
  return make_list(lines);
}

Ref account_of(const Stub& stub, const char* name) {
  return executor_of(stub.compiled) != nullptr ? attribute(stub.compiled, name) : none();
}

Ref seconds_of(const Stub& stub) {
  if (stub.timed_calls == 0) return none();
  const Executor* executor = executor_of(stub.compiled);
  return steal_or_throw(
      PyFloat_FromDouble(*stub.seconds + (executor != nullptr ? executor->account().backward_seconds : 0)));
}

template <auto Read>
constexpr PyGetSetDef field(const char* name, const char* doc) {
  return {name, [](PyObject* self, void*) { return at_boundary([&] { return Read(stub_of(self)); }); },
          nullptr, doc, nullptr};
}

PyGetSetDef fields[] = {
    field<[](Stub& stub) { return make_str(stub.name); }>("name",
                                                          "__compiled_fn_<n> or __resume_at_<offset>_<n>."),
    field<[](Stub& stub) { return make_str(is_compiled(stub) ? "compiled" : "resume"); }>(
        "kind", "'compiled' or 'resume'."),
    field<[](Stub& stub) { return stub.function; }>("function", "The name of the user's function."),
    field<[](Stub& stub) { return stub.filename; }>("filename", "That function's file."),
    field<[](Stub& stub) { return make_int(stub.line); }>("lineno",
                                                          "Where the graph starts, or execution resumes."),
    field<[](Stub& stub) { return is_compiled(stub) ? Ref::create(graph_module_of(stub)) : none(); }>(
        "graph", "The GraphModule that the backend got; None for a resume stub."),
    field<graphs_of>("graphs", "The stub's graph, or those compiled so far for a resume stub."),
    field<[](Stub& stub) { return or_none(stub.parent); }>("parent",
                                                           "The stub that created this one, or None."),
    field<[](Stub& stub) { return make_list(stub.children); }>("children", "The stubs that can run next."),
    field<[](Stub& stub) { return is_compiled(stub) ? none() : make_str(stub.reason); }>(
        "reason", "Why the graph broke; None for a compiled stub."),
    field<guards_of>("guards", "The conditions under which a compiled stub is used."),
    field<[](Stub& stub) { return make_int(stub.calls); }>("calls", "How many times it has run."),
    field<[](Stub& stub) { return account_of(stub, "kernels_run"); }>(
        "kernels_run", "How many fused kernels its calls have run; None unless it is on the native backend."),
    field<[](Stub& stub) { return stub.outline ? or_none(stub.outline->code()) : none(); }>(
        "code", "The rewritten code that calls a compiled stub."),
    field<source_of>("source", "That code as Python to read."),
    field<seconds_of>("seconds",
                      "How long the calls took that ran under config.time_graphs; None if none did."),
    field<[](Stub& stub) { return make_int(stub.timed_calls); }>("_timed_calls", "How many those were."),
    field<plan_of>("plan",
                   "The kernels and calls that it runs, as text; None unless it is on the native backend."),
    field<[](Stub& stub) { return account_of(stub, "launches"); }>("_launches", "The same as data."),
    field<[](Stub& stub) { return account_of(stub, "ir"); }>("_ir",
                                                             "The ATen IR of its latest plan, or None."),
    field<[](Stub& stub) { return account_of(stub, "replays"); }>(
        "replays", "How many CUDA graphs its calls have replayed; None unless it is on the native backend."),
    field<[](Stub& stub) { return account_of(stub, "fallbacks"); }>(
        "fallbacks",
        "How many of its calls finished through Python, by reason; None unless it is on the native backend."),
    {},
};

PyObject* represent(PyObject* self) {
  return at_boundary([&] {
    const Stub& stub = stub_of(self);
    return make_str("<Stub " + (stub.name.empty() ? "for an exception handler, not reached yet" : stub.name) +
                    ">");
  });
}

constexpr const char* kDoc =
    "A live view of one __compiled_fn_* or __resume_at_* stub.\n\n"
    "    for stub in torchtrace.stubs(fn):\n"
    "        print(stub.name, stub.lineno, stub.graphs)\n";

}  // namespace

PyTypeObject* stub_type() {
  static PyTypeObject* const type =
      Box<Stub>::make_type("torchtrace.Stub", {{Py_tp_repr, reinterpret_cast<void*>(represent)},
                                               {Py_tp_getset, fields},
                                               {Py_tp_doc, const_cast<char*>(kDoc)}});
  return type;
}

Ref plan_of(Stub& stub) {
  if (executor_of(stub.compiled) == nullptr) return none();
  return call_python(package::text_of_plan(), account_of(stub, "launches"), graph_module_of(stub));
}

Ref source_of(const Stub& stub) {
  if (!stub.outline || !stub.guards) return none();
  return call_python(package::source_of(), stub.outline->to_python(*stub.guards, stub.name));
}

Ref make_stub(Stub stub) { return Box<Stub>::make<call_stub>(stub_type(), std::move(stub)); }

Stub& stub_of(PyObject* object) { return *Box<Stub>::contents_or_null(object); }

}  // namespace torchtrace
