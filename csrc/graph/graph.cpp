#include "graph/graph.h"

#include <algorithm>
#include <stdexcept>

#include "python/objects.h"

namespace torchtrace {
namespace {

void renumber_uses(Argument& argument, const std::unordered_map<NodeId, NodeId>& numbers) {
  if (argument.kind == Argument::Kind::Node) argument.node = numbers.at(argument.node);
  for (Argument& item : argument.items) renumber_uses(item, numbers);
}

}  // namespace

Node renumbered(Node node, const std::unordered_map<NodeId, NodeId>& numbers) {
  for (Argument& argument : node.args) renumber_uses(argument, numbers);
  for (Keyword& keyword : node.kwargs) renumber_uses(keyword.value, numbers);
  return node;
}

int Graph::operation_count() const {
  return static_cast<int>(std::ranges::count_if(nodes_, [](const Node& node) {
    return node.kind == Node::Kind::CallFunction || node.kind == Node::Kind::CallMethod ||
           node.kind == Node::Kind::CallModule;
  }));
}

Ref make_structure(const Argument& structure, std::span<const Ref> values) {
  switch (structure.kind) {
    case Argument::Kind::Tuple:
      if (!structure.constant) return torchtrace::make_tuple(values);
      return steal_or_throw(PyObject_CallObject(structure.constant, torchtrace::make_tuple(values)));
    case Argument::Kind::List: return make_list(values);
    case Argument::Kind::Slice:
      if (values.size() != 3) break;
      return steal_or_throw(PySlice_New(values[0], values[1], values[2]));
    case Argument::Kind::Dict: {
      if (values.size() % 2 != 0) break;
      Ref dict = steal_or_throw(PyDict_New());
      for (std::size_t i = 0; i < values.size(); i += 2)
        check(PyDict_SetItem(dict, values[i], values[i + 1]));
      return dict;
    }
    default: break;
  }
  throw std::logic_error("malformed structure in a graph");
}

void list_references(const Graph& graph, std::vector<const Ref*>& into) {
  const auto add = [&](const auto& again, const Argument& argument) -> void {
    if (argument.constant) into.push_back(&argument.constant);
    for (const Argument& item : argument.items) again(again, item);
  };
  for (const Node& node : graph.nodes()) {
    if (PyObject_IS_GC(node.target) != 0 && !PyCFunction_Check(node.target.get()))
      into.push_back(&node.target);
    for (const Argument& argument : node.args) add(add, argument);
    for (const Keyword& keyword : node.kwargs) add(add, keyword.value);
  }
}

}  // namespace torchtrace
