#include "passes/effect_order.h"

#include <algorithm>

namespace torchtrace {
namespace {

// Something that any number of nodes may read between two writes.
class Resource {
 public:
  void read(NodeId reader, std::vector<NodeId>& before) {
    if (last_write_ >= 0) before.push_back(last_write_);
    readers_.push_back(reader);
  }

  void write(NodeId writer, std::vector<NodeId>& before) {
    if (last_write_ >= 0) before.push_back(last_write_);
    before.insert(before.end(), readers_.begin(), readers_.end());
    readers_.clear();
    last_write_ = writer;
  }

 private:
  NodeId last_write_ = -1;
  std::vector<NodeId> readers_;
};

}  // namespace

Dependencies effect_order(const Graph& graph, const Behaviors& behaviors, const Memory& memory) {
  Resource modes;
  Resource generator;
  Resource external;
  std::vector<Resource> internal(graph.size());
  const auto memory_of = [&](NodeId id) -> Resource& {
    return memory.is_external(id) ? external : internal[memory.base_of(id)];
  };

  Dependencies order(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].kind == Node::Kind::Input || graph[id].kind == Node::Kind::Output) continue;
    const Behavior& behavior = behaviors[id];
    std::vector<NodeId>& before = order[id];
    if (behavior.is_barrier()) {
      modes.write(id, before);
    } else {
      modes.read(id, before);
    }
    if (behavior.effects.is_random) generator.write(id, before);
    if (behavior.effects.can_fail_on_data) external.read(id, before);
    for_each_use(graph[id], [&](NodeId used) {
      if (behaviors[used].value.kind != ValueFacts::Kind::Integer) memory_of(used).read(id, before);
    });
    for (const NodeId operand : behavior.written) memory_of(operand).write(id, before);

    std::erase(before, id);
    std::ranges::sort(before);
    before.erase(std::ranges::unique(before).begin(), before.end());
  }
  return order;
}

}  // namespace torchtrace
