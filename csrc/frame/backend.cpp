#include "frame/backend.h"

#include <algorithm>
#include <cstdlib>

#include "python/package.h"
#include "runtime/callable.h"
#include "torch/function_modes.h"
#include "trace/tensors/sizes.h"

namespace torchtrace {
namespace {

// A graph starts at its first operation in its own function.
void locate(Stub& stub, const Site& site, PyObject* own_code) {
  const PyCodeObject* code = decode(own_code).object;
  stub.function = Ref::create(code->co_name);
  stub.filename = Ref::create(code->co_filename);
  stub.line = site.stub ? stub_of(site.stub).line : code->co_firstlineno;
  const auto first =
      std::ranges::find_if(stub.graph.nodes(), [](const Node& node) { return node.origin != nullptr; });
  if (first == stub.graph.nodes().end()) return;
  for (const Origin* origin = first->origin.get(); origin != nullptr; origin = origin->caller.get()) {
    if (origin->function.get() == code->co_name && origin->filename.get() == code->co_filename)
      stub.line = origin->line;
  }
}

std::string compile_natively(Stub& stub, PyObject* examples, PyObject* given) {
  const NativeOptions options = {attribute(given, "uses_cuda_graphs").get() == Py_True,
                                 attribute(given, "freezes_weights").get() == Py_True};
  stub.compiled =
      make_callable(Executor(Script(stub.graph, nullptr), tuple_items(examples), stub.name, options));
  return " (" + std::to_string(executor_of(stub.compiled)->account().python_operations) + " of " +
         std::to_string(stub.graph.operation_count()) + " operations call back into Python)";
}

// A backend may run the graph, which must not harm the caller.
Ref run_backend(Stub& stub, Trace& trace, std::vector<Ref> examples) {
  for (const int position : stub.call->written()) examples[position] = copy_of(examples[position]);
  const Isolation isolation;
  // The trace has inlined their __torch_function__. Otherwise the protocol stays on, for FX's proxies.
  std::optional<SubclassesDisabled> plain_tensors;
  const auto is_subclass = [](const Ref& input) {
    return is_tensor_type(Py_TYPE(input.get())) && !is_plain_tensor(input);
  };
  if (std::ranges::any_of(examples, is_subclass)) plain_tensors.emplace();
  PyObject* module = graph_module_of(stub, tuple_items(torchtrace::make_tuple(examples)));
  std::vector<Ref> written;
  for (const int position : stub.call->written()) written.push_back(make_int(position));
  check(PyObject_SetItem(attribute(module, "meta"), "written_inputs"_py, torchtrace::make_tuple(written)));
  annotate_symbols(trace, stub.graph, module);
  return call_python(package::compile_graph(), trace.settings.options, module, make_list(examples),
                     is_dumping() ? package::save_graph() : Py_None);
}

}  // namespace

bool is_dumping() { return std::getenv("TORCHTRACE_DUMP") != nullptr; }

std::string compile_graph(Session& session, const Site& site, Captured& captured, PyObject* own_code) {
  Trace& trace = *captured.traced.trace;
  Stub& stub = stub_of(captured.compiled);
  stub.call.emplace(trace);
  stub.graph = std::move(trace.recording.graph);
  if (!has_symbols(trace)) stub.guards = finished_guards(captured);  // a backend can add to those on symbols
  locate(stub, site, own_code);
  enroll(session, captured.compiled);

  std::vector<Ref> examples;
  examples.reserve(trace.recording.inputs.size());
  for (const SourceId input : trace.recording.inputs) examples.push_back(trace.examples[input]);
  try {
    if (attribute(trace.settings.options, "is_plain_native").get() == Py_True)
      return compile_natively(stub, torchtrace::make_tuple(examples), trace.settings.options);
    stub.compiled = run_backend(stub, trace, std::move(examples));
    return "";
  } catch (...) {
    std::erase_if(session.stubs, [&](const Ref& other) { return other.get() == captured.compiled.get(); });
    throw;
  }
}

}  // namespace torchtrace
