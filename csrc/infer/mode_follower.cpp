#include "infer/mode_follower.h"

#include <algorithm>

#include "graph/evaluation.h"
#include "infer/targets.h"
#include "python/objects.h"

namespace torchtrace {
namespace {

Ref autocast_dtype(const std::string& device) {
  return call_python(imported("torch", "get_autocast_dtype"), make_str(device));
}

std::string name_of(const Node& call) {
  const Ref name = optional_attribute(call.target, "__name__");
  return name ? str_of(name) : "";
}

}  // namespace

bool ModeFollower::follow(const Node& setter) {
  bool is_constant = true;
  for_each_use(setter, [&](NodeId) { is_constant = false; });
  if (!is_constant || !setter.kwargs.empty()) return false;
  if (setter.args.empty()) return true;  // those only look after autocast's cache
  try {
    if (name_of(setter) == "set_autocast_dtype" && setter.args[0].kind == Argument::Kind::Constant) {
      const std::string device = str_of(setter.args[0].constant);
      initial_dtypes_.try_emplace(device, autocast_dtype(device));
    }
    call_with_arguments(setter.target, setter, nullptr);
  } catch (const PythonError& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return false;
  }
  has_own_dtype_ = std::ranges::any_of(initial_dtypes_, [](const auto& initial) {
    return autocast_dtype(initial.first).get() != initial.second.get();
  });
  index_ = static_cast<int>(std::ranges::find(seen_, current_modes()) - seen_.begin());
  if (index_ == std::ssize(seen_)) seen_.push_back(current_modes());
  return true;
}

void ModeFollower::lose_track(const Node& call) {
  first_number_ += static_cast<int>(seen_.size());
  seen_ = {current_modes()};
  index_ = 0;
  // How torch.export, and Dynamo in some versions, write `with torch.autocast(...)`.
  if (name_of(call) == "_enter_autocast") ++unknown_autocasts_;
  if (name_of(call) == "_exit_autocast") --unknown_autocasts_;
}

bool ModeFollower::has_own_autocast_dtype() const { return has_own_dtype_ || unknown_autocasts_ > 0; }

}  // namespace torchtrace
