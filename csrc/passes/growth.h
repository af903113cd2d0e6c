// Grows the copies of a region in lockstep, so that they stay alike.
#pragma once

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "passes/analysis.h"

namespace torchtrace {

// A node and one of its operands: the smallest region.
struct Edge {
  NodeId user;
  NodeId operand;
};

// Equal for edges that are copies of one another.
std::vector<int> shape_of(const Analysis& analysis, Edge edge);

class Growth {
 public:
  explicit Growth(Analysis& analysis) : analysis_(analysis), owners_(analysis.graph.size(), -1) {}

  // Starts again, with a copy for each of these edges of one shape that is available and overlaps no other.
  void plant(std::span<const Edge> seeds);
  // Adds every neighbour that all the copies have. The result may still break the rules of boundary.h.
  Region grow();
  // Gives up the fewest copies that lets the rest grow further. False if no two of them can.
  bool narrow();

 private:
  struct Sprout {
    Copy nodes;
    // Its nodes and their operands, numbered as they were first met. The copies agree on these numbers,
    // which is what it means for them to be wired alike.
    std::unordered_map<NodeId, int> names;
    NodeId first = 0;
    NodeId last = 0;
  };

  // The way from a slot to a neighbour: to an operand, or else to one of the users that have some label.
  struct Step {
    int slot = 0;
    int index = 0;  // among the operands, or among those users
    std::optional<int> user_label{};
    int priority = 0;
    bool operator<(const Step& other) const { return priority < other.priority; }
  };

  struct Offer {
    int sprout;
    NodeId node;
  };

  const Sprout& sample() const { return sprouts_[sprouts_.size() / 2]; }
  bool is_free(NodeId id) const { return id >= 0 && analysis_.is_available[id] && owners_[id] < 0; }
  void add(Sprout& sprout, NodeId id);
  void release(const Sprout& sprout);
  void push(const Step& step);
  void push_steps_from(int slot);
  NodeId follow(const Sprout& sprout, const Step& step) const;
  std::vector<Offer> largest_agreement(const Step& step);
  bool has_detour(const Sprout& sprout, NodeId id, const Dependencies& neighbours) const;
  void note_difference(const Step& step);

  Analysis& analysis_;
  std::vector<NodeId> owners_;  // for each node, slot 0 of the copy that has it, or -1
  std::vector<Sprout> sprouts_;
  std::vector<Step> steps_;     // a heap
  std::vector<Step> disputed_;  // those that not all the copies could take
};

}  // namespace torchtrace
