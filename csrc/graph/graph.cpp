#include "graph/graph.h"

#include <algorithm>

namespace torchtrace {

int Graph::operation_count() const {
  return static_cast<int>(std::ranges::count_if(nodes_, [](const Node& node) {
    return node.kind == Node::Kind::CallFunction || node.kind == Node::Kind::CallMethod ||
           node.kind == Node::Kind::CallModule;
  }));
}

}  // namespace torchtrace
