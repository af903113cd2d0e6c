// Private entry points to the graph IR, in its text form, for tests.
#include "bindings/bindings.h"
#include "fx/fx.h"
#include "graph/parser.h"
#include "graph/printer.h"
#include "graph/verifier.h"
#include "python/objects.h"

namespace torchtrace {
namespace {

PyObject* text_to_fx(PyObject* /*module*/, PyObject* args) {
  return at_boundary([&] {
    const char* text = nullptr;
    PyObject* names = nullptr;
    PyObject* examples = nullptr;
    if (PyArg_ParseTuple(args, "s|O!O!", &text, &PyDict_Type, &names, &PyTuple_Type, &examples) == 0) {
      throw PythonError();
    }
    const Graph graph = parse_graph(text, names);
    verify(graph);
    return examples == nullptr ? to_fx(graph) : to_fx(graph, tuple_items(examples));
  });
}

PyObject* fx_to_text(PyObject* /*module*/, PyObject* args) {
  return at_boundary([&] {
    PyObject* graph_module = nullptr;
    PyObject* names = nullptr;
    if (PyArg_ParseTuple(args, "O|O!", &graph_module, &PyDict_Type, &names) == 0) throw PythonError();
    const Graph graph = from_fx(graph_module);
    verify(graph);
    return make_str(to_string(graph, {.names = names}));
  });
}

PyMethodDef functions[] = {
    {"_text_to_fx", text_to_fx, METH_VARARGS, "_text_to_fx(text, names={}, examples=()) -> GraphModule"},
    {"_fx_to_text", fx_to_text, METH_VARARGS, "_fx_to_text(graph_module, names={}) -> str"},
    {nullptr, nullptr, 0, nullptr},
};

const Binding binding([](PyObject* module) { check(PyModule_AddFunctions(module, functions)); });

}  // namespace
}  // namespace torchtrace
