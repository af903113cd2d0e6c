// How a graph is run for one set of input metadata and modes.
//
// A plan is a prediction. Each tensor that LibTorch makes is checked against it, and from the first surprise
// on the remaining nodes are called through Python. Only fused and unused calls are taken on trust.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "graph/evaluation.h"
#include "graph/graph.h"
#include "infer/inference.h"
#include "torch/tensors.h"

namespace torchtrace {

struct Program;
class Shortcut;

// Where a node's value is while the plan runs. Registers hold what ATen can take, and need no GIL;
// cells hold Python objects.
struct Place {
  enum class Kind : std::uint8_t {
    Constant,  // `object` itself
    Tensor,    // in a register
    Number,    // in a register and in a cell; `object` is an example
    Sequence,  // `items`, in an instance of the type `object` that a cell keeps once it is made
    Object,    // in a cell; nothing is known about it
  };
  Kind kind = Kind::Constant;
  int reg = -1;
  int cell = -1;
  Ref object{};
  std::vector<Place> items{};
};

// The register holds a tensor like this, unless it has been released.
struct Expectation {
  int reg;
  const TensorMeta* meta;
};

struct Step {
  NodeId node = -1;
  const Program* program = nullptr;  // null: the node is called through Python
  std::vector<int> registers{};      // one for each of the program's slots
  std::vector<Expectation> expected{};
  std::optional<Modes> expected_modes{};  // after code that could change them
  std::vector<int> released_registers{};
  std::vector<int> released_cells{};
  std::optional<Effects> stage_effects{};      // set if the program is plain kernels, which could be fused
  std::shared_ptr<const Shortcut> shortcut{};  // through this step and some that follow
};

struct Plan {
  Modes modes;
  std::vector<Expectation> expected_inputs;
  std::vector<Place> places;  // one for each node
  std::vector<Step> steps;    // a node whose value is known without running anything has none
  int register_count = 0;
  int cell_count = 0;
  int python_operations = 0;
  int fused_operations = 0;  // ATen calls
  int kernels = 0;           // that those became

  // What the steps point into.
  std::vector<std::shared_ptr<const Inference>> inferences;
  std::deque<TensorMeta> metas;
};

// A graph, with what every plan for it needs to know.
struct Script {
  Script(Graph graph, PyObject* owner);

  Graph graph;
  Ref owner;  // the module that GetAttr and CallModule nodes refer to
  std::vector<NodeId> inputs;
  NodeId output = -1;
  std::vector<NodeId> last_use;  // of each node; itself if it has none

  // What a GetAttr or CallModule node's path leads to now.
  Ref look_up(const Node& node) const { return follow_path(owner, node.target); }
};

// Under the current modes, which must not be intercepted.
Plan make_plan(const Script& script, std::span<PyObject* const> examples);

}  // namespace torchtrace
