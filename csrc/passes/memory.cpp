#include "passes/memory.h"

#include "passes/disjoint_sets.h"

namespace torchtrace {

Memory::Memory(const Graph& graph, const Behaviors& behaviors)
    : bases_(graph.size()),
      objects_(graph.size()),
      is_external_(graph.size()),
      last_writes_(graph.size(), -1) {
  DisjointSets sharing(graph.size());
  DisjointSets identical(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId operand : behaviors[id].aliased) {
      sharing.unite(id, operand);
      if (behaviors[id].may_return_operand) identical.unite(id, operand);
    }
  }
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Behavior& behavior = behaviors[id];
    bases_[id] = sharing.find(id);
    objects_[id] = identical.find(id);
    for (const NodeId operand : behavior.written) last_writes_[sharing.find(operand)] = id;

    const bool is_given = graph[id].kind == Node::Kind::Input || graph[id].kind == Node::Kind::GetAttr;
    if (is_given || behavior.leaks_operands) is_external_[bases_[id]] = true;
    if (behavior.leaks_operands)
      for_each_use(graph[id], [&](NodeId used) { is_external_[bases_[used]] = true; });
  }
}

}  // namespace torchtrace
