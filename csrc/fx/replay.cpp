#include "fx/replay.h"

#include <algorithm>

#include "fx/fx.h"
#include "graph/interpreter.h"
#include "python/box.h"

namespace torchtrace {
namespace {

// Makes tuples and slices of constants once. Lists and dicts are made for each call, which may change them.
void fold_constants(Argument& argument) {
  for (Argument& item : argument.items) fold_constants(item);
  if (argument.kind != Argument::Kind::Tuple && argument.kind != Argument::Kind::Slice) return;
  std::vector<Ref> values;
  for (const Argument& item : argument.items) {
    if (item.kind != Argument::Kind::Constant) return;
    values.push_back(item.constant);
  }
  argument = Argument::of_constant(make_structure(argument, values));
}

using Replay = Box<GraphInterpreter>;

Ref call_replay(PyObject* self, Positional args) {
  if (args.size() != 2 || !PyTuple_Check(args[1]))
    throw_python(PyExc_TypeError, "a replay takes a module and a tuple of inputs");
  const GraphInterpreter& interpreter = Replay::contents(self);
  return interpreter.run_from(0, interpreter.input_values(tuple_items(args[1])), args[0]);
}

// A target may be a closure that leads back to the GraphModule.
int traverse_replay(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  const GraphInterpreter* interpreter = Replay::contents_or_null(self);
  if (interpreter == nullptr) return 0;
  for (const Node& node : interpreter->graph.nodes()) {
    if (const int status = traverse_node(node, visit, arg)) return status;
  }
  return 0;
}

PyTypeObject* replay_type() {
  static PyTypeObject* type = nullptr;  // an initializer's lock could deadlock with the GIL
  if (type == nullptr)
    type = Replay::make_type("torchtrace._C.Replay",
                             {{Py_tp_traverse, reinterpret_cast<void*>(traverse_replay)}});
  return type;
}

Ref replay_of_module(Positional args) { return make_replay(calls_from_fx(args[0])); }

}  // namespace

Ref make_replay(Graph graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (Argument& argument : graph[id].args) fold_constants(argument);
    for (Keyword& keyword : graph[id].kwargs) fold_constants(keyword.value);
  }
  return Replay::make<call_replay>(replay_type(), GraphInterpreter(std::move(graph)));
}

Ref replay_factory() { return Ref::create(native_function<replay_of_module, 1>("make_replay")); }

}  // namespace torchtrace
