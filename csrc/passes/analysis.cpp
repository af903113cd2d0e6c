#include "passes/analysis.h"

#include <algorithm>

#include "passes/effect_order.h"
#include "passes/labels.h"

namespace torchtrace {
namespace {

void link_nodes(Analysis& analysis) {
  for (NodeId id = 0; id < analysis.graph.size(); ++id) {
    for_each_use(analysis.graph[id], [&](NodeId used) {
      analysis.operands[id].push_back(used);
      std::vector<NodeId>& users = analysis.users[used];
      if (!users.empty() && users.back() == id) return;
      users.push_back(id);
      analysis.predecessors[id].push_back(used);
    });
  }
  for (std::vector<NodeId>& users : analysis.users) {
    std::ranges::sort(users, {}, [&](NodeId user) { return std::pair(analysis.labels[user], user); });
  }
  analysis.successors = reversed(analysis.predecessors);
}

void follow_gradients(Analysis& analysis) {
  for (NodeId id = analysis.graph.size() - 1; id >= 0; --id) {
    const Behavior& behavior = analysis.behaviors[id];
    // The gradient of a write comes by way of the memory.
    const bool is_source = analysis.graph[id].kind == Node::Kind::Output || !behavior.written.empty();
    if (!is_source && !analysis.gets_gradient[id]) continue;
    for (const NodeId operand : analysis.operands[id]) {
      if (analysis.behaviors[operand].value.may_require_grad) analysis.gets_gradient[operand] = true;
    }
  }
}

// What keeps a call out of every region.
Obstacle lasting_obstacle(const Analysis& analysis, NodeId id) {
  const Behavior& behavior = analysis.behaviors[id];
  if (behavior.is_barrier()) return obstacle::kOpaque;
  // PyTorch takes invoke_subgraph to be pure: it may run the body once more, or merge two calls.
  if (behavior.effects.is_random) return obstacle::kRandom;
  if (behavior.depends_on_context) return obstacle::kContext;
  const auto is_external = [&](NodeId operand) { return analysis.memory.is_external(operand); };
  if (std::ranges::any_of(behavior.written, is_external)) return obstacle::kWritesInput;
  const auto cannot_be_passed = [&](NodeId operand) {
    return !analysis.is_available[operand] &&
           analysis.behaviors[operand].value.kind == ValueFacts::Kind::Other;
  };
  return std::ranges::any_of(analysis.operands[id], cannot_be_passed) ? obstacle::kInputKind : Obstacle();
}

}  // namespace

Analysis::Analysis(const Graph& graph, const Behaviors& behaviors)
    : graph(graph),
      behaviors(behaviors),
      memory(graph, behaviors),
      labels(label_nodes(graph, behaviors, memory)),
      operands(graph.size()),
      users(graph.size()),
      predecessors(effect_order(graph, behaviors, memory)),
      gets_gradient(graph.size()),
      is_available(graph.size()),
      obstacles(graph.size()) {
  link_nodes(*this);
  follow_gradients(*this);
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node::Kind kind = graph[id].kind;
    if (kind == Node::Kind::Input || kind == Node::Kind::GetAttr || kind == Node::Kind::Output) continue;
    if (behaviors[id].effects.sets_mode) continue;
    obstacles[id] = lasting_obstacle(*this, id);
    is_available[id] = obstacles[id].empty();
  }
}

}  // namespace torchtrace
