// The graph IR: torch-level calls in execution order, stored in one array and linked by index.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "python/ref.h"
#include "torch/tensor_meta.h"

namespace torchtrace {

using NodeId = int;

// An argument of a call: another node's value, a Python constant, or a structure of arguments.
struct Argument {
  enum class Kind : std::uint8_t { Node, Constant, Tuple, List, Slice, Dict };
  Kind kind = Kind::Constant;
  NodeId node = -1;
  Ref constant{};                 // on a Tuple: the class of a named tuple, or null
  std::vector<Argument> items{};  // a slice has three; a dict alternates keys and values

  static Argument of_node(NodeId node) { return {.kind = Kind::Node, .node = node}; }
  static Argument of_constant(Ref constant) { return {.constant = std::move(constant)}; }
  static Argument of_items(Kind kind, std::vector<Argument> items) {
    return {.kind = kind, .items = std::move(items)};
  }
};

struct Keyword {
  Ref name;
  Argument value;
};

// One frame of the user's stack at an operation. Nodes share the frames of their callers.
struct Origin {
  std::shared_ptr<const Origin> caller;
  Ref filename;
  Ref function;
  int line = 0;
  // Set where the frame is the call of an nn.Module: its path, as in "L['self'].layers.0", and class name.
  std::string module_path{};
  std::string module_class{};
  Ref module_type{};  // a weak reference to that class, or null
};

struct Effects {
  bool mutates = false;           // writes to a tensor that it was given
  bool is_random = false;         // draws from a generator
  bool sets_mode = false;         // changes grad mode, autocast or the like
  bool can_fail_on_data = false;  // may raise for some values, such as an index out of range
  bool operator==(const Effects&) const = default;
};

// What it takes to leave a graph at a node; see trace/effects/exits.h. Passes may move nodes, so these count
// in turns: the places that the tensor operations had in the trace.
struct ExitNotes {
  int turn = -1;
  int kept_until = -1;         // an exit at this turn, or just after it, still needs the node's value
  int newest_needed = -1;      // of the values that an exit needs, if the node is one that may fail
  bool takes_signals = true;   // an exit just after it is sure to work
  bool ends_try = false;       // a signal that is noticed any later would miss the handlers
  int try_start = -1;          // the first turn of that block
  int check_step = 0;          // of a check: the step of the trace from which CPython takes over if it fails
  bool is_guess = false;       // a check that the program didn't ask for
  bool is_unforeseen = false;  // its value, or its sizes, depend on data, so that no plan reaches past it
};

struct Node {
  // The kinds of torch.fx. An Output has one argument: in a traced graph, a flat tuple of nodes.
  enum class Kind : std::uint8_t { Input, CallFunction, CallMethod, CallModule, GetAttr, Output };
  Kind kind = Kind::CallFunction;
  Ref target{};  // the callable of a CallFunction; otherwise a name
  std::vector<Argument> args{};
  std::vector<Keyword> kwargs{};
  std::optional<TensorMeta> meta{};  // if the value is a tensor: as it is just after this node
  Effects effects{};
  std::shared_ptr<const Origin> origin{};
  std::optional<Size> size{};  // if the value is an int that has symbols
  ExitNotes exit{};
};

// Nodes only use earlier nodes. Inputs may stand anywhere; their order is that of the graph's parameters.
class Graph {
 public:
  NodeId add(Node node) {
    nodes_.push_back(std::move(node));
    return static_cast<NodeId>(nodes_.size()) - 1;
  }
  const Node& operator[](NodeId id) const { return nodes_[id]; }
  Node& operator[](NodeId id) { return nodes_[id]; }
  const std::vector<Node>& nodes() const { return nodes_; }
  int size() const { return static_cast<int>(nodes_.size()); }
  // How many nodes are calls.
  int operation_count() const;

 private:
  std::vector<Node> nodes_;
};

// The Python tuple, list, slice or dict that `structure` describes, given the values of its items.
Ref make_structure(const Argument& structure, std::span<const Ref> values);

// Its targets and constants, for the search for cycles that the collector can't see.
void list_references(const Graph& graph, std::vector<const Ref*>& into);

// The node as it is in another graph, where those that it uses have these numbers.
Node renumbered(Node node, const std::unordered_map<NodeId, NodeId>& numbers);

// Calls visit(NodeId) for each use of a node, left to right.
template <typename Visit>
void for_each_use(const Argument& argument, Visit&& visit) {
  if (argument.kind == Argument::Kind::Node) visit(argument.node);
  for (const Argument& item : argument.items) for_each_use(item, visit);
}
template <typename Visit>
void for_each_use(const Node& node, Visit&& visit) {
  for (const Argument& argument : node.args) for_each_use(argument, visit);
  for (const Keyword& keyword : node.kwargs) for_each_use(keyword.value, visit);
}

}  // namespace torchtrace
