#include "passes/deduplicate.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <queue>
#include <tuple>
#include <unordered_set>

#include "passes/growth.h"
#include "passes/schedule.h"

namespace torchtrace {
namespace {

// How often a region may trade copies for size. Each time reaches one more level of a model's nesting.
constexpr int kMaxNarrowings = 8;

// All the edges of one shape: where the copies of a region start to grow.
struct Seed {
  std::vector<Edge> edges;
  int available = 0;  // how many of them touch no region that was taken
  // The most that it is expected to save. Taking other regions only lowers that, so the search need not
  // look at a seed again until it is the most promising one.
  std::int64_t promise = std::numeric_limits<std::int64_t>::max();
};

// An edge as one of its two nodes sees it.
struct Link {
  NodeId neighbour;
  int seed;
};

std::vector<int> complement(const std::vector<int>& sorted, int size) {
  std::vector<int> all(size);
  std::iota(all.begin(), all.end(), 0);
  std::vector<int> others;
  std::ranges::set_difference(all, sorted, std::back_inserter(others));
  return others;
}

class Search {
 public:
  Search(const Graph& graph, const Behaviors& behaviors) : analysis_(graph, behaviors) { collect_seeds(); }

  Sharing run() {
    for (int seed = 0; seed < std::ssize(seeds_); ++seed) enqueue(seed, seeds_[seed].promise);
    while (!queue_.empty()) {
      const auto [promise, count, seed] = queue_.top();
      queue_.pop();
      if (promise != seeds_[seed].promise) continue;  // it was queued again since
      Region region = seeds_[seed].available > 1 ? best_region_from(seed) : Region();
      const std::int64_t saving = region.saving();
      if (saving > 0 && (saving >= promise || queue_.empty() || saving >= std::get<0>(queue_.top()))) {
        take(std::move(region));
      }
      enqueue(seed, saving);
    }
    std::ranges::sort(taken_, {}, [](const SharedRegion& shared) { return shared.region.copies[0][0]; });
    return {std::move(taken_), schedule_.moves(), std::move(analysis_.obstacles)};
  }

 private:
  void collect_seeds() {
    std::map<std::vector<int>, int> by_shape;
    for (NodeId user = 0; user < analysis_.graph.size(); ++user) {
      if (!analysis_.is_available[user]) continue;
      for (const NodeId operand : analysis_.operands[user]) {
        if (!analysis_.is_available[operand]) continue;
        const int seed =
            by_shape.try_emplace(shape_of(analysis_, {user, operand}), seeds_.size()).first->second;
        if (seed == std::ssize(seeds_)) seeds_.emplace_back();
        std::vector<Edge>& edges = seeds_[seed].edges;
        if (!edges.empty() && edges.back().user == user) continue;  // as in x * x
        edges.push_back({user, operand});
        ++seeds_[seed].available;
        links_[user].push_back({operand, seed});
        links_[operand].push_back({user, seed});
      }
    }
  }

  void enqueue(int seed, std::int64_t promise) {
    seeds_[seed].promise = promise;
    if (promise > 0 && seeds_[seed].available > 1) queue_.emplace(promise, seeds_[seed].available, seed);
  }

  Region best_region_from(int seed) {
    Region best;
    std::vector<int> followers;
    growth_.plant(seeds_[seed].edges);
    for (int narrowings = 0; narrowings <= kMaxNarrowings; ++narrowings) {
      Region region = growth_.grow();
      if (region.saving() > 0) find_followers(region, followers);
      if (region.saving() > best.saving()) make_valid(region);
      if (region.saving() > best.saving()) best = std::move(region);
      if (!growth_.narrow()) break;
    }
    for (const int follower : followers) {
      if (follower != seed && seeds_[follower].promise > best.saving()) enqueue(follower, best.saving());
    }
    return best;
  }

  // The seeds that occur nowhere but once in each copy. They would grow into the same region, and skipping
  // them is what makes the search linear.
  void find_followers(const Region& region, std::vector<int>& followers) const {
    const std::unordered_set<NodeId> members(region.copies.front().begin(), region.copies.front().end());
    for (const NodeId id : region.copies.front()) {
      for (const auto [neighbour, seed] : links_[id]) {
        if (members.contains(neighbour) && seeds_[seed].available <= region.count())
          followers.push_back(seed);
      }
    }
  }

  // Shrinks the region until it can be shared, perhaps to nothing.
  void make_valid(Region& region) {
    do {
      boundary_.trim(region);
      if (region.saving() == 0) return;
    } while (break_cycles(region));

    const Interface interface = boundary_.interface_of(region);
    const auto is_tensor = [&](NodeId id) {
      return analysis_.behaviors[id].value.kind == ValueFacts::Kind::Tensor;
    };
    // PyTorch finds the mode to trace a body in by its tensors, and drops a call that has no results.
    if (interface.outputs.empty() || std::ranges::none_of(interface.inputs.front(), is_tensor)) region = {};
  }

  // Either gives up the copies that would make cycles or cuts them all in two, whichever leaves more.
  // False if there is no cycle.
  bool break_cycles(Region& region) {
    Region acyclic;
    std::vector<int> late;
    for (const Copy& copy : region.copies) {
      std::vector<int> found = schedule_.merge(copy);
      for (const int slot : found) analysis_.obstacles[copy[slot]] = obstacle::kCycle;
      if (found.empty()) acyclic.copies.push_back(copy);
      if (late.empty()) late = std::move(found);
    }
    schedule_.roll_back();
    if (late.empty()) return false;
    const std::vector<int> early = complement(late, region.size());
    const std::vector<int>& part = early.size() >= late.size() ? early : late;
    if (early.empty() ||
        acyclic.saving() >= Region::saving_of(region.count(), static_cast<int>(part.size()))) {
      region = std::move(acyclic);
    } else {
      region.select(part);
    }
    return true;
  }

  void take(Region region) {
    for (const Copy& copy : region.copies) {
      schedule_.merge(copy);
      for (const NodeId id : copy) {
        analysis_.is_available[id] = false;
        analysis_.obstacles[id] = {};
        for (const auto [neighbour, seed] : links_[id]) {
          if (analysis_.is_available[neighbour]) --seeds_[seed].available;
        }
      }
    }
    schedule_.commit();
    Interface interface = boundary_.interface_of(region);
    taken_.push_back({std::move(region), std::move(interface)});
  }

  Analysis analysis_;
  Growth growth_{analysis_};
  Boundary boundary_{analysis_};
  MergeSchedule schedule_{analysis_};
  std::vector<Seed> seeds_;
  std::vector<std::vector<Link>> links_{analysis_.labels.size()};  // of each node
  std::priority_queue<std::tuple<std::int64_t, int, int>> queue_;  // promise, available edges, seed
  std::vector<SharedRegion> taken_;
};

}  // namespace

Sharing deduplicate(const Graph& graph, const Behaviors& behaviors) { return Search(graph, behaviors).run(); }

}  // namespace torchtrace
