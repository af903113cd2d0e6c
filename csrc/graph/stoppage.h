// Where a running graph stopped, told by whoever runs it to the stub that called it.
#pragma once

#include <functional>
#include <memory>
#include <unordered_map>

#include "graph/graph.h"

namespace torchtrace {

struct Stoppage {
  int turn = -1;                        // of the operation that raised or was interrupted; -1 if unknown
  std::unordered_map<int, Ref> values;  // of the earlier operations, by turn, as far as they are still there
};

// Hears of the graphs that fail on this thread while it is the newest.
class StoppageListener {
 public:
  StoppageListener();
  ~StoppageListener() { newest_ = outer_; }
  StoppageListener(const StoppageListener&) = delete;
  StoppageListener& operator=(const StoppageListener&) = delete;

  // `value_of` is null for what is gone. A graph reports after any that it has called, and so replaces that.
  static void report(const Graph& graph, NodeId node, const std::function<Ref(NodeId)>& value_of);

  std::unique_ptr<Stoppage> take() { return std::move(stoppage_); }

 private:
  StoppageListener*& newest_;
  StoppageListener* outer_;
  std::unique_ptr<Stoppage> stoppage_;
};

}  // namespace torchtrace
