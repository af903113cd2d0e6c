// A piece of a graph that occurs several times, and the reasons why a node can't be part of one.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "graph/graph.h"

namespace torchtrace {

// One occurrence. Nodes at the same index, or slot, of two copies have the same label and wiring.
using Copy = std::vector<NodeId>;

struct Region {
  std::vector<Copy> copies;

  int count() const { return static_cast<int>(copies.size()); }
  int size() const { return copies.empty() ? 0 : static_cast<int>(copies.front().size()); }
  // How many fewer operations a backend has to compile if the copies share one body.
  std::int64_t saving() const { return saving_of(count(), size()); }
  static std::int64_t saving_of(int count, int size) {
    return count < 2 || size < 2 ? 0 : std::int64_t{count - 1} * size;
  }

  // Rebuilds each copy from these of its slots.
  void select(const std::vector<int>& slots) {
    for (Copy& copy : copies) {
      Copy selected;
      selected.reserve(slots.size());
      for (const int slot : slots) selected.push_back(copy[slot]);
      copy = std::move(selected);
    }
  }
};

// Completes "left outside: it ...". Empty where there is none.
using Obstacle = std::string_view;

namespace obstacle {
constexpr Obstacle kOpaque = "has effects that are not known";
constexpr Obstacle kRandom = "draws random numbers";
constexpr Obstacle kContext = "would be compiled differently in a subgraph";
constexpr Obstacle kDiffers = "differs between the copies in a constant, in metadata, in mode or in wiring";
constexpr Obstacle kWritesInput = "writes to an input of the region";
constexpr Obstacle kAliasesInput = "would be an output that aliases an input";
constexpr Obstacle kAliasesOutput = "would be an output that aliases another";
constexpr Obstacle kInputKind = "needs an input that is not known to be a tensor or an integer";
constexpr Obstacle kOutputKind = "would be an output that is not known to be a tensor";
constexpr Obstacle kRepeatedInput = "needs an input that may be the same tensor as another";
constexpr Obstacle kInputChanges = "needs an input that is overwritten before the backward pass";
constexpr Obstacle kNoGradient = "would be an output that gets no gradient, beside one that does";
constexpr Obstacle kWriteOrder = "comes before a write in one copy, and after it in another";
constexpr Obstacle kCycle = "would make a cycle with nodes outside the region, or delay too many";
}  // namespace obstacle

}  // namespace torchtrace
