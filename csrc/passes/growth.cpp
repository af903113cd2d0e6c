#include "passes/growth.h"

#include <algorithm>
#include <map>
#include <utility>

namespace torchtrace {
namespace {

// A detour that is longer is left for the schedule to find.
constexpr int kDetourSearchLimit = 256;

// Appends the label of a node and the names of it and its operands. Those that have none get the next ones.
void append_wiring(const Analysis& analysis, NodeId id, const std::unordered_map<NodeId, int>& names,
                   std::unordered_map<NodeId, int>& new_names, std::vector<int>& wiring) {
  const auto append = [&](NodeId node) {
    const auto known = names.find(node);
    const int next = static_cast<int>(names.size() + new_names.size());
    wiring.push_back((known != names.end() ? known : new_names.try_emplace(node, next).first)->second);
  };
  wiring.push_back(analysis.labels[id]);
  append(id);
  for (const NodeId operand : analysis.operands[id]) append(operand);
}

}  // namespace

std::vector<int> shape_of(const Analysis& analysis, Edge edge) {
  std::unordered_map<NodeId, int> names;
  std::vector<int> shape;
  append_wiring(analysis, edge.user, {}, names, shape);
  append_wiring(analysis, edge.operand, {}, names, shape);
  return shape;
}

void Growth::plant(std::span<const Edge> seeds) {
  for (const Sprout& sprout : sprouts_) release(sprout);
  sprouts_.clear();
  steps_.clear();
  disputed_.clear();
  for (const auto [user, operand] : seeds) {
    if (!is_free(user) || !is_free(operand)) continue;
    Sprout& sprout = sprouts_.emplace_back(Sprout{.first = operand, .last = user});
    add(sprout, user);
    add(sprout, operand);
  }
  if (sprouts_.size() < 2) return;
  push_steps_from(0);
  push_steps_from(1);
}

Region Growth::grow() {
  while (!steps_.empty()) {
    std::pop_heap(steps_.begin(), steps_.end());
    const Step step = steps_.back();
    steps_.pop_back();
    const NodeId neighbour = follow(sample(), step);
    if (neighbour >= 0 && owners_[neighbour] == sample().nodes.front()) continue;
    if (is_free(neighbour) &&
        has_detour(sample(), neighbour, step.user_label ? analysis_.predecessors : analysis_.successors)) {
      analysis_.obstacles[neighbour] = obstacle::kCycle;
      continue;
    }
    const std::vector<Offer> offers = largest_agreement(step);
    if (offers.size() < sprouts_.size()) {
      note_difference(step);
      disputed_.push_back(step);
      continue;
    }
    for (const auto [sprout, node] : offers) add(sprouts_[sprout], node);
    push_steps_from(static_cast<int>(sample().nodes.size()) - 1);
  }
  Region region;
  for (const Sprout& sprout : sprouts_) region.copies.push_back(sprout.nodes);
  return region;
}

bool Growth::narrow() {
  if (sprouts_.size() <= 2) return false;
  std::vector<Offer> best;
  for (const Step& step : disputed_) {
    std::vector<Offer> offers = largest_agreement(step);
    if (offers.size() > best.size() && offers.size() < sprouts_.size()) best = std::move(offers);
  }
  if (best.size() < 2) return false;
  std::vector<Sprout> kept;
  kept.reserve(best.size());
  for (const Offer& offer : best) kept.push_back(std::exchange(sprouts_[offer.sprout], {}));
  for (const Sprout& sprout : std::exchange(sprouts_, std::move(kept))) release(sprout);
  for (const Step& step : std::exchange(disputed_, {})) push(step);
  return true;
}

void Growth::add(Sprout& sprout, NodeId id) {
  sprout.nodes.push_back(id);
  owners_[id] = sprout.nodes.front();
  sprout.first = std::min(sprout.first, id);
  sprout.last = std::max(sprout.last, id);
  const auto name = [&](NodeId node) {
    sprout.names.try_emplace(node, static_cast<int>(sprout.names.size()));
  };
  name(id);
  for (const NodeId operand : analysis_.operands[id]) name(operand);
}

void Growth::release(const Sprout& sprout) {
  for (const NodeId id : sprout.nodes) owners_[id] = -1;
}

void Growth::push(const Step& step) {
  steps_.push_back(step);
  std::push_heap(steps_.begin(), steps_.end());
}

// Operands go first, latest first, and then users, earliest first. So a node is reached after the nodes
// between it and the region, and copies that feed each other meet at a clean cut.
void Growth::push_steps_from(int slot) {
  const NodeId id = sample().nodes[slot];
  const std::vector<NodeId>& operands = analysis_.operands[id];
  for (int index = 0; index < std::ssize(operands); ++index) {
    if (analysis_.is_available[operands[index]])
      push({.slot = slot, .index = index, .priority = operands[index]});
  }
  Step step{.slot = slot};
  for (const NodeId user : analysis_.users[id]) {
    step.index = step.user_label == analysis_.labels[user] ? step.index + 1 : 0;
    step.user_label = analysis_.labels[user];
    step.priority = -user;
    if (analysis_.is_available[user]) push(step);
  }
}

NodeId Growth::follow(const Sprout& sprout, const Step& step) const {
  const NodeId id = sprout.nodes[step.slot];
  if (!step.user_label) return analysis_.operands[id][step.index];
  const auto label_of = [&](NodeId user) { return analysis_.labels[user]; };
  const auto alike = std::ranges::equal_range(analysis_.users[id], *step.user_label, {}, label_of);
  return step.index < std::ssize(alike) ? alike[step.index] : -1;
}

// The most copies that the step takes to distinct nodes of one label and wiring.
std::vector<Growth::Offer> Growth::largest_agreement(const Step& step) {
  std::map<std::vector<int>, std::vector<Offer>> by_wiring;
  std::unordered_map<NodeId, int> new_names;
  std::vector<int> wiring;
  for (int index = 0; index < std::ssize(sprouts_); ++index) {
    const NodeId id = follow(sprouts_[index], step);
    if (!is_free(id)) continue;
    owners_[id] = id;  // so that no other copy offers it
    new_names.clear();
    wiring.clear();
    append_wiring(analysis_, id, sprouts_[index].names, new_names, wiring);
    by_wiring[wiring].push_back({index, id});
  }
  std::vector<Offer> largest;
  for (auto& [ignored, offers] : by_wiring) {
    for (const Offer& offer : offers) owners_[offer.node] = -1;
    if (offers.size() > largest.size()) largest = std::move(offers);
  }
  return largest;
}

// Whether a path leads from the node to the copy through a node that is in neither. That one would have to
// run in the middle of the call. Stopping here saves growing what would be cut off again.
bool Growth::has_detour(const Sprout& sprout, NodeId id, const Dependencies& neighbours) const {
  const NodeId first = std::min(sprout.first, id);
  const NodeId last = std::max(sprout.last, id);
  int budget = kDetourSearchLimit;
  std::vector<NodeId> reached = {id};
  for (std::size_t i = 0; i < reached.size(); ++i) {
    for (const NodeId next : neighbours[reached[i]]) {
      if (--budget < 0) return false;
      if (next < first || next > last) continue;
      const bool is_member = owners_[next] == sprout.nodes.front();
      if (is_member && i > 0) return true;
      if (!is_member && std::ranges::find(reached, next) == reached.end()) reached.push_back(next);
    }
  }
  return false;
}

// For the log: near-copies are worth a mention, unrelated neighbours are not.
void Growth::note_difference(const Step& step) {
  if (step.user_label) return;
  const NodeId first = follow(sprouts_.front(), step);
  const NodeId last = follow(sprouts_.back(), step);
  if (first == last || !is_free(first) || !is_free(last)) return;
  if (analysis_.graph[first].target.get() != analysis_.graph[last].target.get()) return;
  analysis_.obstacles[first] = analysis_.obstacles[last] = obstacle::kDiffers;
}

}  // namespace torchtrace
