#include "fx/replay.h"

#include <algorithm>

#include "fx/fx.h"
#include "graph/interpreter.h"
#include "python/objects.h"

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

struct Replay {
  PyObject base;
  GraphInterpreter* interpreter;
};

GraphInterpreter*& interpreter_of(PyObject* replay) { return reinterpret_cast<Replay*>(replay)->interpreter; }

PyObject* call_replay(PyObject* self, PyObject* args, PyObject* /*kwargs*/) {
  return at_boundary([&] {
    PyObject* owner = nullptr;
    PyObject* inputs = nullptr;
    if (PyArg_ParseTuple(args, "OO!", &owner, &PyTuple_Type, &inputs) == 0) throw PythonError();
    const GraphInterpreter& interpreter = *interpreter_of(self);
    return interpreter.run_from(0, interpreter.input_values(tuple_items(inputs)), owner);
  });
}

// A target may be a closure that leads back to the GraphModule. Like a tuple, a replay needs no tp_clear.
int traverse_replay(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (interpreter_of(self) == nullptr) return 0;
  for (const Node& node : interpreter_of(self)->graph.nodes()) {
    if (const int status = traverse_node(node, visit, arg)) return status;
  }
  return 0;
}

void destroy_replay(PyObject* self) {
  const Ref type = Ref::steal(as_object(Py_TYPE(self)));
  PyObject_GC_UnTrack(self);
  delete interpreter_of(self);
  PyObject_GC_Del(self);
}

PyTypeObject* replay_type() {
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(call_replay)},
                                {Py_tp_traverse, reinterpret_cast<void*>(traverse_replay)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(destroy_replay)},
                                {0, nullptr}};
  static PyType_Spec spec = {
      .name = "torchtrace._C.Replay",
      .basicsize = sizeof(Replay),
      .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
      .slots = slots};
  // Not a static initializer: its lock would deadlock with the GIL if another thread ran meanwhile.
  static PyObject* type = nullptr;
  if (type == nullptr) type = steal_or_throw(PyType_FromSpec(&spec)).release();
  return as_type(type);
}

PyObject* replay_of_module(PyObject* /*self*/, PyObject* graph_module) {
  return at_boundary([&] { return make_replay(calls_from_fx(graph_module)); });
}

}  // namespace

Ref make_replay(Graph graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (Argument& argument : graph[id].args) fold_constants(argument);
    for (Keyword& keyword : graph[id].kwargs) fold_constants(keyword.value);
  }
  auto interpreter = std::make_unique<GraphInterpreter>(std::move(graph));
  Ref replay = steal_or_throw(PyType_GenericAlloc(replay_type(), 0));
  interpreter_of(replay) = interpreter.release();
  return replay;
}

Ref replay_factory() {
  static PyMethodDef definition = {"make_replay", replay_of_module, METH_O, nullptr};
  return steal_or_throw(PyCFunction_New(&definition, nullptr));
}

}  // namespace torchtrace
