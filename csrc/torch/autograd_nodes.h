// Making nodes of autograd's graph, whose pointer type depends on PyTorch's version.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <memory>
#include <type_traits>

namespace torchtrace {

using NodePointer = decltype(torch::autograd::Edge::function);

template <typename Derived, typename... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<NodePointer, std::shared_ptr<torch::autograd::Node>>) {
    // This deleter frees a long chain of nodes without recursion.
    return std::shared_ptr<Derived>(new Derived(std::forward<Arguments>(arguments)...),
                                    [](Derived* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<Derived>(std::forward<Arguments>(arguments)...);
  }
}

// A node that hands the gradient of such a tensor on to the edge.
inline torch::autograd::Edge passage_to(torch::autograd::Edge edge, const at::Tensor& tensor) {
  using torch::autograd::variable_list;
  struct Passage final : torch::autograd::Node {
    using Node::Node;
    variable_list apply(variable_list&& gradients) override { return std::move(gradients); }
    std::string name() const override { return "PassBackward"; }
  };
  const auto node = make_node<Passage>(torch::autograd::edge_list{std::move(edge)});
  return {node, node->add_input_metadata(tensor)};
}

}  // namespace torchtrace
