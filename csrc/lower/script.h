// A torch-level graph, with what every plan for it needs to know.
#pragma once

#include "graph/interpreter.h"

namespace torchtrace {

struct Script : GraphInterpreter {
  // Raises ValueError for a graph that can't be run.
  Script(Graph graph, PyObject* owner);

  Ref owner;  // the module that GetAttr and CallModule nodes refer to

  // What a GetAttr or CallModule node's path leads to now.
  Ref look_up(const Node& node) const { return follow_path(owner, node.target); }
  // Calls every node through Python.
  Ref interpret(std::span<PyObject* const> arguments) const {
    return run_from(0, input_values(arguments), owner);
  }
};

}  // namespace torchtrace
