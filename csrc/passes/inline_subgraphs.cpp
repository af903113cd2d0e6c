#include "passes/inline_subgraphs.h"

#include <algorithm>
#include <map>
#include <span>
#include <string>

#include "fx/fx.h"
#include "python/objects.h"

namespace torchtrace {
namespace {

// What stands for each node of a graph in the one that is being built.
using Substitutes = std::vector<Argument>;

void substitute(Argument& argument, const Substitutes& substitutes) {
  if (argument.kind == Argument::Kind::Node) {
    argument = substitutes[argument.node];
    return;
  }
  for (Argument& item : argument.items) substitute(item, substitutes);
}

Node substituted(Node node, const Substitutes& substitutes) {
  for (Argument& argument : node.args) substitute(argument, substitutes);
  for (Keyword& keyword : node.kwargs) substitute(keyword.value, substitutes);
  return node;
}

class Inliner {
 public:
  explicit Inliner(PyObject* owner) : owner_(owner) {}

  Graph run(Graph graph) {
    Substitutes substitutes;
    for (NodeId id = 0; id < graph.size(); ++id) {
      substitutes.push_back(add(substituted(std::move(graph[id]), substitutes)));
    }
    return std::move(flat_);
  }

 private:
  Argument add(Node node) {
    if (const Argument* item = picked_item(node)) return *item;
    if (const Graph* body = body_called_by(node)) {
      return splice(*body, str_of(flat_[node.args[0].node].target), std::span(node.args).subspan(2));
    }
    return Argument::of_node(flat_.add(std::move(node)));
  }

  const Argument* picked_item(const Node& node) const {
    if (node.target.get() != getitem_ || node.args.size() != 2) return nullptr;
    const Argument& key = node.args[1];
    if (node.args[0].kind != Argument::Kind::Tuple || key.kind != Argument::Kind::Constant ||
        !PyLong_CheckExact(key.constant)) {
      return nullptr;
    }
    const Py_ssize_t index = PyNumber_AsSsize_t(key.constant, nullptr);
    return index >= 0 && index < std::ssize(node.args[0].items) ? &node.args[0].items[index] : nullptr;
  }

  // invoke_subgraph(body, identifier, *operands)
  const Graph* body_called_by(const Node& node) {
    if (node.target.get() != invoke_subgraph_ || node.args.size() < 2 || !node.kwargs.empty()) return nullptr;
    if (node.args[0].kind != Argument::Kind::Node) return nullptr;
    const Node& attribute = flat_[node.args[0].node];
    if (attribute.kind != Node::Kind::GetAttr) return nullptr;
    const auto [entry, is_new] = bodies_.try_emplace(str_of(attribute.target));
    if (is_new) entry->second = read_body(entry->first);
    if (!entry->second) return nullptr;
    const auto parameters = std::ranges::count(entry->second->nodes(), Node::Kind::Input, &Node::kind);
    return parameters == std::ssize(node.args) - 2 ? &*entry->second : nullptr;
  }

  std::optional<Graph> read_body(const std::string& path) const {
    const Ref body = optional_attribute(owner_, path.c_str());
    if (!body || check(PyObject_IsInstance(body, imported("torch.fx", "GraphModule"))) == 0)
      return std::nullopt;
    return from_fx(body);
  }

  Argument splice(const Graph& body, const std::string& path, std::span<const Argument> operands) {
    Substitutes substitutes;
    auto next_operand = operands.begin();
    for (const Node& original : body.nodes()) {
      Node node = substituted(original, substitutes);
      node.exit = {};  // they are those of the first copy of the region
      if (node.kind == Node::Kind::Output) return std::move(node.args.at(0));
      if (node.kind == Node::Kind::GetAttr || node.kind == Node::Kind::CallModule) {
        node.target = make_str(path + "." + str_of(node.target));
      }
      if (node.kind == Node::Kind::Input) {
        substitutes.push_back(*next_operand++);
      } else {
        substitutes.push_back(Argument::of_node(flat_.add(std::move(node))));
      }
    }
    return Argument::of_constant(none());
  }

  PyObject* owner_;
  Ref getitem_ = imported("operator", "getitem");
  Ref invoke_subgraph_ = imported("torch", "ops.higher_order.invoke_subgraph");
  std::map<std::string, std::optional<Graph>> bodies_;
  Graph flat_;
};

}  // namespace

Graph inline_subgraphs(Graph graph, PyObject* owner) { return Inliner(owner).run(std::move(graph)); }

}  // namespace torchtrace
