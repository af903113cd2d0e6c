// The ATen graphs that torchtrace/_export/aten_graph.py turns into FX.
#include "bindings/bindings.h"
#include "frame/graph_call.h"
#include "fx/fx.h"
#include "python/native_function.h"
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

void bind_export(PyObject* module) { add_function<functionalize_module, 7>(module, "functionalize"); }

const Binding binding(bind_export);

}  // namespace
}  // namespace torchtrace
