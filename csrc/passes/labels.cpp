#include "passes/labels.h"

#include <string>
#include <string_view>
#include <unordered_map>

#include "python/objects.h"

namespace torchtrace {
namespace {

class Labeler {
 public:
  Labeler(const Graph& graph, const Behaviors& behaviors, const Memory& memory)
      : graph_(graph),
        behaviors_(behaviors),
        memory_(memory),
        values_(graph.size()),
        histories_(graph.size(), -1) {}

  std::vector<int> run() {
    std::vector<int> labels(graph_.size());
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Behavior& behavior = behaviors_[id];
      add_value(behavior.value);
      values_[id] = finish();
      add_call(id);
      labels[id] = finish();
      // A compiler may build in an integer that has no formula, so it only matches one that is made alike.
      if (behavior.value.kind == ValueFacts::Kind::Integer && behavior.value.description.empty()) {
        values_[id] = labels[id];
      }
      if (!behavior.changes_metadata) continue;
      for (const NodeId operand : behavior.written) {
        int& history = histories_[memory_.base_of(operand)];
        add('h', history, labels[id]);
        history = finish();
      }
    }
    return labels;
  }

 private:
  template <typename... Values>
  void add(const Values&... values) {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): some of the values are addresses
    (key_.append(reinterpret_cast<const char*>(&values), sizeof(Values)), ...);
  }

  void add_text(std::string_view text) {
    add(text.size());
    key_ += text;
  }

  // The number of all that was added since the last time.
  int finish() {
    const int number = numbers_.try_emplace(key_, static_cast<int>(numbers_.size())).first->second;
    key_.clear();
    return number;
  }

  void add_value(const ValueFacts& value) {
    add('v', value.kind, value.may_require_grad);
    add_text(value.description);
  }

  void add_call(NodeId id) {
    const Node& node = graph_[id];
    add('c', node.kind, values_[id], behaviors_[id].mode);
    const bool is_call = node.kind == Node::Kind::CallFunction || node.kind == Node::Kind::CallMethod;
    // Two such calls may give different results, however alike they look.
    if (!is_call || behaviors_[id].is_opaque || behaviors_[id].depends_on_context) return add(id);
    if (node.kind == Node::Kind::CallFunction) {
      add(node.target.get());
    } else {
      add_constant(node.target);
    }
    add_arguments(node.args);
    for (const Keyword& keyword : node.kwargs) {
      add_constant(keyword.name);
      add_argument(keyword.value);
    }
  }

  void add_arguments(const std::vector<Argument>& arguments) {
    add(arguments.size());
    for (const Argument& argument : arguments) add_argument(argument);
  }

  void add_argument(const Argument& argument) {
    add(argument.kind);
    if (argument.kind == Argument::Kind::Constant) return add_constant(argument.constant);
    // A description dates from when the value was made; the history says what has changed it since.
    if (argument.kind == Argument::Kind::Node) {
      return add(values_[argument.node], histories_[memory_.base_of(argument.node)]);
    }
    add(argument.constant.get());
    add_arguments(argument.items);
  }

  // A call with a constant that is more than its value is opaque, so a repr says all.
  void add_constant(PyObject* constant) {
    add(Py_TYPE(constant));
    if (PyFloat_Check(constant)) return add(PyFloat_AS_DOUBLE(constant));
    if (PyTuple_Check(constant)) {
      add(PyTuple_GET_SIZE(constant));
      for (PyObject* item : tuple_items(constant)) add_constant(item);
      return;
    }
    const auto [entry, is_new] = spellings_.try_emplace(constant);
    if (is_new) {
      // Python refuses to write a very long integer in decimal.
      entry->second =
          PyLong_Check(constant) ? str_of(steal_or_throw(PyNumber_ToBase(constant, 16))) : repr_of(constant);
    }
    add_text(entry->second);
  }

  const Graph& graph_;
  const Behaviors& behaviors_;
  const Memory& memory_;
  std::vector<int> values_;     // the number of each node's description
  std::vector<int> histories_;  // by base: the number of the changes made to its metadata so far
  std::string key_;
  std::unordered_map<std::string, int> numbers_;
  std::unordered_map<PyObject*, std::string> spellings_;  // of constants that the graph keeps alive
};

}  // namespace

std::vector<int> label_nodes(const Graph& graph, const Behaviors& behaviors, const Memory& memory) {
  return Labeler(graph, behaviors, memory).run();
}

}  // namespace torchtrace
