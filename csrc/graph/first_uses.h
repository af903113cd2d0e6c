#pragma once

#include <algorithm>
#include <array>
#include <unordered_map>

namespace torchtrace {

// Tells where each operand of a call first stood. Most calls have too few to pay for a table, but torch.cat
// can have thousands.
template <typename Operand>
class FirstUses {
 public:
  // Takes the next operand.
  int add(Operand operand) {
    const int position = count_++;
    if (position < kFew) few_[position] = operand;
    const auto end = few_.begin() + std::min(count_, kFew);
    if (const auto found = std::find(few_.begin(), end, operand); found != end)
      return static_cast<int>(found - few_.begin());
    return others_.try_emplace(operand, position).first->second;
  }

 private:
  static constexpr int kFew = 16;

  int count_ = 0;
  std::array<Operand, kFew> few_{};
  std::unordered_map<Operand, int> others_;
};

}  // namespace torchtrace
