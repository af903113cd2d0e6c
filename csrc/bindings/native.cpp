// The native backend, for a graph that comes as a GraphModule.
#include <string>

#include "bindings/bindings.h"
#include "fx/fx.h"
#include "log/log.h"
#include "passes/inline_subgraphs.h"
#include "python/native_function.h"
#include "runtime/callable.h"

namespace torchtrace {
namespace {

// thaw(weight) drops what freezing has kept of it.
Ref thaw_weight(Positional args) {
  thaw(args[0]);
  return none();
}

// native_backend(gm, example_inputs, cuda_graphs=True, freezing=False)
Ref native_backend(Positional args) {
  const auto flag = [&](std::size_t index, bool unless_given) {
    return index < args.size() ? check(PyObject_IsTrue(args[index])) != 0 : unless_given;
  };
  PyObject* graph_module = args[0];
  const Ref examples = steal_or_throw(PySequence_Tuple(args[1]));
  const Ref meta = optional_attribute(graph_module, "meta");
  PyObject* stub = meta && PyDict_Check(meta.get()) ? PyDict_GetItem(meta, "stub"_py) : nullptr;
  Executor executor(Script(inline_subgraphs(from_fx(graph_module), graph_module), graph_module),
                    tuple_items(examples), stub != nullptr ? str_of(stub) : "a graph",
                    {flag(2, true), flag(3, false)});
  const std::int64_t operations = executor.script().graph.operation_count();
  const std::int64_t in_python = executor.account().python_operations;
  log::write(log::Topic::Timing,
             "native: " + std::to_string(in_python) + " of " + std::to_string(operations) +
                 " operations call back into Python",
             {{"operations", operations}, {"python_operations", in_python}});
  return make_callable(std::move(executor));
}

const Binding binding([](PyObject* module) {
  add_function<native_backend, 2>(module, "native_backend");
  add_function<thaw_weight, 1>(module, "thaw");
});

}  // namespace
}  // namespace torchtrace
