// Private entry points to the graph IR, for tests and benchmarks.
#include "graph/fx.h"

#include "bindings/bindings.h"
#include "python/objects.h"

namespace torchtrace {
namespace {

PyObject* through_ir(PyObject* /*module*/, PyObject* graph_module) {
  return at_boundary([&] { return to_fx(from_fx(graph_module)); });
}

PyMethodDef functions[] = {
    {"_through_ir", through_ir, METH_O, "to_fx(from_fx(graph_module))"},
    {nullptr, nullptr, 0, nullptr},
};

const Binding binding([](PyObject* module) { check(PyModule_AddFunctions(module, functions)); });

}  // namespace
}  // namespace torchtrace
