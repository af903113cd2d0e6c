// Follows a graph's changes of grad and autocast mode by making them, and undoes them when it is destroyed.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "torch/tensors.h"

namespace torchtrace {

class ModeFollower {
 public:
  ModeFollower() = default;
  ~ModeFollower() { restore_modes(initial_); }
  ModeFollower(const ModeFollower&) = delete;
  ModeFollower& operator=(const ModeFollower&) = delete;

  // Makes the call of a mode setter. False if its arguments are not valid constants.
  bool follow(const Node& setter);
  // For a call that can't be made, but may change the modes: no earlier number is ever used again.
  void lose_track(const Node& call);

  // Equal at two points of the graph only if the modes are.
  int number() const { return first_number_ + index_; }
  // Whether autocast may now have another dtype than outside the graph.
  bool has_own_autocast_dtype() const;

 private:
  Modes initial_ = current_modes();
  std::vector<Modes> seen_ = {initial_};  // since track was last lost
  int first_number_ = 0;
  int index_ = 0;
  std::map<std::string, Ref> initial_dtypes_;  // by device type, for those that the graph sets
  bool has_own_dtype_ = false;
  int unknown_autocasts_ = 0;  // entered and not yet left
};

}  // namespace torchtrace
