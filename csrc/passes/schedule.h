// Keeps track of whether copies can each run as a single step, all together, without a cycle.
#pragma once

#include <utility>
#include <vector>

#include "passes/analysis.h"

namespace torchtrace {

class MergeSchedule {
 public:
  explicit MergeSchedule(const Analysis& analysis);

  // Makes the copy a single step and returns nothing. If that would make a cycle, it changes nothing and
  // returns the slots that depend on the copy itself by way of other nodes: all of them, if the copy is
  // spread over too much of the graph to tell.
  std::vector<int> merge(const Copy& copy);
  // Undoes the merges since the last commit.
  void roll_back();
  void commit();

  // What puts the graph in order, if each merged copy runs in the place of its last node.
  std::vector<Move> moves() const;

 private:
  const Analysis& analysis_;
  // No node has an earlier time than one that it depends on, and the nodes of a step have the same. So a
  // search for a path into a copy can stop at the copy's time, which is what keeps it short.
  std::vector<int> times_;
  std::vector<int> step_of_;  // an index into steps_, or -1
  std::vector<Copy> steps_;
  std::size_t committed_ = 0;
  std::vector<std::pair<NodeId, int>> former_times_;
  std::vector<bool> is_reached_;  // all false between searches
};

}  // namespace torchtrace
