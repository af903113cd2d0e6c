#include "graph/verifier.h"

#include <algorithm>

#include "python/objects.h"

namespace torchtrace {
namespace {

class NodeVerifier {
 public:
  NodeVerifier(const Graph& graph, NodeId id) : node_(graph[id]), id_(id), is_last_(id == graph.size() - 1) {}

  void verify() const {
    verify_kind();
    for (const Argument& argument : node_.args) verify_argument(argument);
    verify_keywords();
    if (node_.meta) verify_meta(*node_.meta);
  }

 private:
  void require(bool holds, std::string_view problem) const {
    if (!holds) throw InvalidGraph("%" + std::to_string(id_) + " " + std::string(problem));
  }

  void verify_kind() const {
    if (node_.kind == Node::Kind::Output) {
      require(is_last_, "is an output, but not the last node");
      require(node_.args.size() == 1 && node_.kwargs.empty(),
              "is an output, so it needs exactly one argument");
      return;
    }
    require(!is_last_, "is the last node, but not an output");
    if (node_.kind == Node::Kind::CallFunction) {
      require(node_.target && PyCallable_Check(node_.target) != 0, "has a target that is not callable");
      return;
    }
    require(node_.target && PyUnicode_Check(node_.target), "has a target that is not a name");
    if (node_.kind == Node::Kind::CallMethod) require(!node_.args.empty(), "calls a method of nothing");
    if (node_.kind == Node::Kind::GetAttr) {
      require(node_.args.empty() && node_.kwargs.empty(), "reads an attribute, but has arguments");
    }
    if (node_.kind == Node::Kind::Input) {
      require(node_.args.size() <= 1 && node_.kwargs.empty(), "is an input with more than a default value");
      for_each_use(node_, [&](NodeId) { require(false, "is an input that uses a node"); });
    }
  }

  void verify_argument(const Argument& argument) const {
    switch (argument.kind) {
      case Argument::Kind::Node:
        require(argument.node >= 0 && argument.node < id_,
                "uses %" + std::to_string(argument.node) + ", which is not an earlier node");
        require(argument.items.empty(), "has a use of a node with items");
        break;
      case Argument::Kind::Constant:
        require(argument.constant != nullptr, "has a null constant");
        require(argument.items.empty(), "has a constant with items");
        break;
      case Argument::Kind::Slice:
        require(argument.items.size() == 3, "has a slice without three items");
        break;
      case Argument::Kind::Dict: require(argument.items.size() % 2 == 0, "has a key without a value"); break;
      case Argument::Kind::Tuple:
      case Argument::Kind::List: break;
    }
    for (const Argument& item : argument.items) verify_argument(item);
  }

  void verify_keywords() const {
    for (auto keyword = node_.kwargs.begin(); keyword != node_.kwargs.end(); ++keyword) {
      require(keyword->name && PyUnicode_Check(keyword->name), "has a keyword that is not a name");
      const auto is_same = [&](const Keyword& other) {
        return PyUnicode_Compare(other.name, keyword->name) == 0;
      };
      require(std::none_of(node_.kwargs.begin(), keyword, is_same),
              "repeats the keyword " + str_of(keyword->name));
      verify_argument(keyword->value);
    }
  }

  void verify_meta(const TensorMeta& meta) const {
    const auto is_negative = [](std::int64_t number) { return number < 0; };
    require(meta.sizes.size() == meta.strides.size(), "has not as many strides as sizes");
    require(std::ranges::none_of(meta.sizes, is_negative) && std::ranges::none_of(meta.strides, is_negative),
            "has a negative size or stride");
  }

  const Node& node_;
  NodeId id_;
  bool is_last_;
};

}  // namespace

void verify(const Graph& graph) {
  if (graph.size() == 0) throw InvalidGraph("the graph has no output");
  for (NodeId id = 0; id < graph.size(); ++id) NodeVerifier(graph, id).verify();
}

}  // namespace torchtrace
