#include "passes/schedule.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <stdexcept>

namespace torchtrace {
namespace {

// How many other nodes may have to wait for a copy, for each of its own. This keeps the pass linear, and
// bounds how much longer it makes values live.
constexpr std::size_t kDelayedPerNode = 64;

}  // namespace

MergeSchedule::MergeSchedule(const Analysis& analysis)
    : analysis_(analysis),
      times_(analysis.graph.size()),
      step_of_(analysis.graph.size(), -1),
      is_reached_(analysis.graph.size()) {
  std::iota(times_.begin(), times_.end(), 0);
}

std::vector<int> MergeSchedule::merge(const Copy& copy) {
  const int step = static_cast<int>(steps_.size());
  int time = 0;
  for (const NodeId id : copy) {
    step_of_[id] = step;
    time = std::max(time, times_[id]);
  }

  std::vector<NodeId> reached;
  const auto mark = [&](NodeId id) {
    is_reached_[id] = true;
    reached.push_back(id);
  };
  const auto reach = [&](NodeId id) {
    if (is_reached_[id] || times_[id] > time) return;
    if (step_of_[id] < 0 || step_of_[id] == step) return mark(id);
    std::ranges::for_each(steps_[step_of_[id]], mark);
  };
  for (const NodeId id : copy) {
    for (const NodeId next : analysis_.successors[id]) {
      if (step_of_[next] != step) reach(next);
    }
  }
  const auto is_too_spread = [&] { return reached.size() > kDelayedPerNode * copy.size(); };
  for (std::size_t followed = 0; followed < reached.size() && !is_too_spread();) {
    std::ranges::for_each(analysis_.successors[reached[followed++]], reach);
  }

  std::vector<int> late;
  for (int slot = 0; slot < std::ssize(copy); ++slot) {
    if (is_reached_[copy[slot]] || is_too_spread()) late.push_back(slot);
  }
  for (const NodeId id : reached) is_reached_[id] = false;
  if (!late.empty()) {
    for (const NodeId id : copy) step_of_[id] = -1;
    return late;
  }
  steps_.push_back(copy);
  reached.insert(reached.end(), copy.begin(), copy.end());
  for (const NodeId id : reached) former_times_.emplace_back(id, std::exchange(times_[id], time));
  return {};
}

void MergeSchedule::roll_back() {
  for (const auto& [id, time] : former_times_ | std::views::reverse) times_[id] = time;
  former_times_.clear();
  for (; steps_.size() > committed_; steps_.pop_back()) {
    for (const NodeId id : steps_.back()) step_of_[id] = -1;
  }
}

void MergeSchedule::commit() {
  former_times_.clear();
  committed_ = steps_.size();
}

std::vector<Move> MergeSchedule::moves() const {
  const Graph& graph = analysis_.graph;
  std::vector<NodeId> places(graph.size());
  std::iota(places.begin(), places.end(), 0);
  for (const Copy& copy : steps_) {
    const NodeId last = std::ranges::max(copy);
    for (const NodeId id : copy) places[id] = last;
  }
  Dependencies dependencies(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId before : analysis_.predecessors[id]) {
      if (places[before] != places[id]) dependencies[places[id]].push_back(places[before]);
    }
    if (id != graph.size() - 1) dependencies.back().push_back(id);  // the output stays last
  }
  std::optional<std::vector<Move>> sorted = stable_topological_sort(dependencies);
  if (!sorted) throw std::logic_error("the shared regions make a cycle");
  return *std::move(sorted);
}

}  // namespace torchtrace
