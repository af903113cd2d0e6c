#include "lower/script.h"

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
    : GraphInterpreter(std::move(source)), owner(Ref::create(module)) {
  for (NodeId id = 0; id < output; ++id) {
    Node& node = graph[id];
    call_subgraph_directly(node);
    if (!owner && (node.kind == Node::Kind::GetAttr || node.kind == Node::Kind::CallModule)) {
      throw_python(PyExc_ValueError, "the graph refers to " + repr_of(node.target) + " but has no module");
    }
  }
  if (output < 0) throw_python(PyExc_ValueError, "the graph has no output");
}

}  // namespace torchtrace
