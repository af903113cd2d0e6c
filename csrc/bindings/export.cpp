// The ATen graphs that torchtrace/_export/aten_graph.py turns into FX.
#include "bindings/bindings.h"
#include "frame/graph_call.h"
#include "fx/fx.h"
#include "python/native_function.h"
#include "runtime/as_called.h"
#include "runtime/functionalize.h"

namespace torchtrace {
namespace {

// functionalize(gm, operands, inputs, is_joint, substitute, detach, refuse)
Ref functionalize_module(Positional args) {
  const Ref operands = steal_or_throw(PySequence_Tuple(args[1]));
  const Ref inputs = steal_or_throw(PySequence_Tuple(args[2]));
  Graph graph = calls_from_fx(args[0]);
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].kind == Node::Kind::CallFunction) graph[id].target = call_python(args[4], graph[id].target);
  }
  const Isolation isolation;
  return functionalize(graph, {.owner = args[0],
                               .operands = tuple_items(operands),
                               .inputs = tuple_items(inputs),
                               .is_joint = check(PyObject_IsTrue(args[3])) != 0,
                               .detach = args[5],
                               .refuse = args[6]});
}

// list_as_called(gm, inputs, for each input whether each size is free)
Ref list_module_as_called(Positional args) {
  const Ref inputs = steal_or_throw(PySequence_Tuple(args[1]));
  const Ref free = steal_or_throw(PySequence_Tuple(args[2]));
  std::vector<Openings> openings;
  for (PyObject* dims : tuple_items(free)) {
    Openings& opening = openings.emplace_back();
    const Ref flags = steal_or_throw(PySequence_Tuple(dims));
    for (PyObject* is_free : tuple_items(flags)) {
      opening.sizes.push_back(is_free == Py_True);
      opening.strides.push_back(false);
    }
  }
  return list_as_called(Script(calls_from_fx(args[0]), args[0]), tuple_items(inputs), openings);
}

void bind_export(PyObject* module) {
  add_function<functionalize_module, 7>(module, "functionalize");
  add_function<list_module_as_called, 3>(module, "list_as_called");
}

const Binding binding(bind_export);

}  // namespace
}  // namespace torchtrace
