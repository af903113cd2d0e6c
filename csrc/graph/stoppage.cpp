#include "graph/stoppage.h"

namespace torchtrace {
namespace {

thread_local StoppageListener* newest_listener = nullptr;

}  // namespace

StoppageListener::StoppageListener() : newest_(newest_listener), outer_(std::exchange(newest_, this)) {}

void StoppageListener::report(const Graph& graph, NodeId node, const std::function<Ref(NodeId)>& value_of) {
  if (newest_listener == nullptr) return;
  auto stoppage = std::make_unique<Stoppage>();
  stoppage->turn = graph[node].exit.turn;
  for (NodeId id = 0; id < node; ++id) {
    if (Ref value = graph[id].exit.turn >= 0 ? value_of(id) : Ref())
      stoppage->values[graph[id].exit.turn] = std::move(value);
  }
  newest_listener->stoppage_ = std::move(stoppage);
}

}  // namespace torchtrace
