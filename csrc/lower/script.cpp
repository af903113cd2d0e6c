#include "lower/script.h"

#include <numeric>

#include "python/objects.h"

namespace torchtrace {
namespace {

// invoke_subgraph(body, identifier, *operands) can only be differentiated under AOTAutograd.
void call_subgraph_directly(Node& node) {
  static PyObject* const higher_order = imported("torch._ops", "HigherOrderOperator").release();
  if (node.kind != Node::Kind::CallFunction ||
      !PyObject_TypeCheck(node.target.get(), as_type(higher_order)) || node.args.size() < 2 ||
      str_of(attribute(node.target, "__name__")) != "invoke_subgraph") {
    return;
  }
  node.target = imported("operator", "call");
  node.args.erase(node.args.begin() + 1);
}

}  // namespace

Script::Script(Graph source, PyObject* module)
    : graph(std::move(source)), owner(Ref::create(module)), last_use(graph.size()) {
  std::iota(last_use.begin(), last_use.end(), 0);
  for (NodeId id = 0; id < graph.size() && output < 0; ++id) {
    Node& node = graph[id];
    call_subgraph_directly(node);
    for_each_use(node, [&](NodeId used) {
      if (used < 0 || used >= id)
        throw_python(PyExc_ValueError, "a node of the graph is used before it is defined");
      last_use[used] = id;
    });
    if (node.kind == Node::Kind::Input) inputs.push_back(id);
    if (node.kind == Node::Kind::Output && node.args.size() == 1) output = id;
    if (!owner && (node.kind == Node::Kind::GetAttr || node.kind == Node::Kind::CallModule)) {
      throw_python(PyExc_ValueError, "the graph refers to " + repr_of(node.target) + " but has no module");
    }
  }
  if (output < 0) throw_python(PyExc_ValueError, "the graph has no output");
}

}  // namespace torchtrace
