// What every Python object that runs a graph needs.
#pragma once

#include <functional>
#include <vector>

#include "graph/graph.h"

namespace torchtrace {

// `value_of` gives the value of a node by its id.
Ref evaluate_argument(const Argument& argument, const auto& value_of) {
  if (argument.kind == Argument::Kind::Node) return value_of(argument.node);
  if (argument.kind == Argument::Kind::Constant) return argument.constant;
  std::vector<Ref> values;
  values.reserve(argument.items.size());
  for (const Argument& item : argument.items) values.push_back(evaluate_argument(item, value_of));
  return make_structure(argument, values);
}

using ValueOf = std::function<Ref(NodeId)>;
// Calls `callable`, or if that is null the method that the node names, with the node's arguments.
Ref call_with_arguments(PyObject* callable, const Node& call, const ValueOf& value_of);

// The attribute at a dotted path, such as a GetAttr node's.
Ref follow_path(PyObject* owner, PyObject* path);

// Shows the garbage collector the objects that a node holds.
int traverse_node(const Node& node, visitproc visit, void* arg);

}  // namespace torchtrace
