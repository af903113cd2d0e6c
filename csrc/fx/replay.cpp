#include "fx/replay.h"

#include <algorithm>

#include "fx/fx.h"
#include "graph/evaluation.h"
#include "python/objects.h"

namespace torchtrace {
namespace {

struct Step {
  Node node;
  Ref keyword_names{};         // null without keywords
  std::vector<NodeId> dead{};  // the values that nothing needs after this step
};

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

std::vector<Step> plan(Graph graph) {
  std::vector<Step> steps(graph.nodes().size());
  std::vector<bool> needed(steps.size());
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    Step& step = steps[id];
    step.node = std::move(graph[id]);
    if (!needed[id]) step.dead.push_back(id);
    for_each_use(step.node, [&](NodeId used) {
      if (!needed[used]) step.dead.push_back(used);
      needed[used] = true;
    });
    // Keywords become trailing arguments, as vectorcall wants them.
    std::vector<Ref> names;
    for (Keyword& keyword : std::exchange(step.node.kwargs, {})) {
      names.push_back(std::move(keyword.name));
      step.node.args.push_back(std::move(keyword.value));
    }
    if (!names.empty()) step.keyword_names = torchtrace::make_tuple(names);
    for (Argument& argument : step.node.args) fold_constants(argument);
  }
  return steps;
}

// The state of one call, so that threads and recursive calls can share the steps.
class Run {
 public:
  Run(const std::vector<Step>& steps, PyObject* owner)
      : steps_(steps), owner_(owner), values_(steps.size()) {}

  Ref operator()(std::span<PyObject* const> inputs) {
    auto next_input = inputs.begin();
    for (std::size_t id = 0; id < steps_.size(); ++id) {
      const Step& step = steps_[id];
      switch (step.node.kind) {
        case Node::Kind::Input:
          if (next_input == inputs.end()) throw_python(PyExc_TypeError, "too few inputs for the graph");
          values_[id] = Ref::create(*next_input++);
          break;
        case Node::Kind::GetAttr: values_[id] = follow_path(owner_, step.node.target); break;
        case Node::Kind::Output: return evaluate(step.node.args.at(0));
        default: values_[id] = call(step);
      }
      for (const NodeId dead : step.dead) values_[dead] = {};
    }
    return none();
  }

 private:
  Ref evaluate(const Argument& argument) const {
    return evaluate_argument(argument, [this](NodeId id) { return values_[id]; });
  }

  Ref call(const Step& step) {
    const Node& node = step.node;
    for (const Argument& argument : node.args) owned_.push_back(evaluate(argument));
    borrowed_.assign(owned_.begin(), owned_.end());
    const std::size_t positional =
        borrowed_.size() - (step.keyword_names ? tuple_items(step.keyword_names).size() : 0);
    const Ref callee = node.kind == Node::Kind::CallModule ? follow_path(owner_, node.target) : node.target;
    const auto vectorcall =
        node.kind == Node::Kind::CallMethod ? PyObject_VectorcallMethod : PyObject_Vectorcall;
    Ref result = steal_or_throw(vectorcall(callee, borrowed_.data(), positional, step.keyword_names));
    owned_.clear();
    return result;
  }

  const std::vector<Step>& steps_;
  PyObject* owner_;
  std::vector<Ref> values_;
  std::vector<Ref> owned_;  // the arguments of the current call
  std::vector<PyObject*> borrowed_;
};

struct Replay {
  PyObject base;
  std::vector<Step>* steps;
};

std::vector<Step>*& steps_of(PyObject* replay) { return reinterpret_cast<Replay*>(replay)->steps; }

PyObject* call_replay(PyObject* self, PyObject* args, PyObject* /*kwargs*/) {
  return at_boundary([&] {
    PyObject* owner = nullptr;
    PyObject* inputs = nullptr;
    if (PyArg_ParseTuple(args, "OO!", &owner, &PyTuple_Type, &inputs) == 0) throw PythonError();
    return Run(*steps_of(self), owner)(tuple_items(inputs));
  });
}

// A target may be a closure that leads back to the GraphModule. Like a tuple, a replay needs no tp_clear.
int traverse_replay(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (steps_of(self) == nullptr) return 0;
  for (const Step& step : *steps_of(self)) {
    if (const int status = traverse_node(step.node, visit, arg)) return status;
  }
  return 0;
}

void destroy_replay(PyObject* self) {
  const Ref type = Ref::steal(as_object(Py_TYPE(self)));
  PyObject_GC_UnTrack(self);
  delete steps_of(self);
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
  auto steps = std::make_unique<std::vector<Step>>(plan(std::move(graph)));
  Ref replay = steal_or_throw(PyType_GenericAlloc(replay_type(), 0));
  steps_of(replay) = steps.release();
  return replay;
}

Ref replay_factory() {
  static PyMethodDef definition = {"make_replay", replay_of_module, METH_O, nullptr};
  return steal_or_throw(PyCFunction_New(&definition, nullptr));
}

}  // namespace torchtrace
