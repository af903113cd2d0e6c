#include "passes/topological_sort.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <queue>

namespace torchtrace {
namespace {

// Kahn's algorithm, which of the ready nodes always takes the one that `Compare` puts last.
// The result is short if there is a cycle.
template <typename Compare>
std::vector<NodeId> take_when_ready(const Dependencies& awaited, const Dependencies& awaiting) {
  std::priority_queue<NodeId, std::vector<NodeId>, Compare> ready;
  std::vector<std::size_t> missing(awaited.size());
  for (NodeId id = 0; id < std::ssize(awaited); ++id) {
    missing[id] = awaited[id].size();
    if (missing[id] == 0) ready.push(id);
  }
  std::vector<NodeId> order;
  while (!ready.empty()) {
    order.push_back(ready.top());
    ready.pop();
    for (const NodeId next : awaiting[order.back()]) {
      if (--missing[next] == 0) ready.push(next);
    }
  }
  return order;
}

// The nodes of a longest increasing subsequence stay where they are, and the others move.
std::vector<Move> fewest_moves_to(const std::vector<NodeId>& order) {
  std::vector<NodeId> tails;  // the lowest last node of an increasing subsequence of each length
  std::vector<NodeId> previous(order.size(), -1);
  for (const NodeId id : order) {
    const auto place = std::ranges::lower_bound(tails, id);
    if (place != tails.begin()) previous[id] = *std::prev(place);
    if (place == tails.end()) {
      tails.push_back(id);
    } else {
      *place = id;
    }
  }
  std::vector<bool> stays(order.size());
  for (NodeId id = tails.empty() ? -1 : tails.back(); id >= 0; id = previous[id]) stays[id] = true;

  std::vector<Move> moves;
  for (std::size_t i = 0; i < order.size(); ++i) {
    if (!stays[order[i]]) moves.push_back({order[i], i == 0 ? -1 : order[i - 1]});
  }
  return moves;
}

bool is_in_order(const Dependencies& dependencies) {
  for (NodeId id = 0; id < std::ssize(dependencies); ++id) {
    if (std::ranges::any_of(dependencies[id], [&](NodeId before) { return before >= id; })) return false;
  }
  return true;
}

}  // namespace

Dependencies reversed(const Dependencies& dependencies) {
  Dependencies dependents(dependencies.size());
  for (NodeId id = 0; id < std::ssize(dependencies); ++id) {
    for (const NodeId before : dependencies[id]) dependents[before].push_back(id);
  }
  return dependents;
}

std::vector<NodeId> find_cycle(const Dependencies& dependencies) {
  enum class State : std::uint8_t { New, OnPath, Done };
  std::vector<State> states(dependencies.size(), State::New);
  std::vector<std::size_t> followed(dependencies.size());
  std::vector<NodeId> path;  // each depends on the next
  for (NodeId start = 0; start < std::ssize(dependencies); ++start) {
    if (states[start] == State::New) path.push_back(start);
    while (!path.empty()) {
      const NodeId id = path.back();
      states[id] = State::OnPath;
      if (followed[id] == dependencies[id].size()) {
        states[id] = State::Done;
        path.pop_back();
        continue;
      }
      const NodeId before = dependencies[id][followed[id]++];
      if (states[before] == State::New) path.push_back(before);
      if (states[before] != State::OnPath) continue;
      path.erase(path.begin(), std::ranges::find(path, before));
      std::reverse(path.begin() + 1, path.end());
      return path;
    }
  }
  return {};
}

std::optional<std::vector<Move>> stable_topological_sort(const Dependencies& dependencies) {
  if (is_in_order(dependencies)) return std::vector<Move>();
  const Dependencies dependents = reversed(dependencies);
  const std::vector<NodeId> delayed = take_when_ready<std::greater<>>(dependencies, dependents);
  if (delayed.size() != dependencies.size()) return std::nullopt;
  std::vector<NodeId> fetched = take_when_ready<std::less<>>(dependents, dependencies);
  std::ranges::reverse(fetched);
  return std::ranges::min(fewest_moves_to(delayed), fewest_moves_to(fetched), {}, &std::vector<Move>::size);
}

}  // namespace torchtrace
