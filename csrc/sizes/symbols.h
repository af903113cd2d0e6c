// The symbols of one graph, and all that has been assumed of them.
#pragma once

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "sizes/conditions.h"

namespace torchtrace {

// An int beyond this gets no symbol, so that arithmetic on symbols stays far from overflow.
constexpr std::int64_t kLargestNumber = std::int64_t{1} << 31;

class Symbols {
 public:
  // The first `reserved` indices are left for symbols that were made elsewhere.
  explicit Symbols(int reserved = 0) : symbols_(reserved), replacements_(reserved) {}

  // The symbol of a size, which is at least 2, or of any other integer.
  Size make(std::int64_t hint, bool is_size);
  // Takes in a symbol that was made elsewhere, keeping its index.
  void adopt(const Size& symbol);
  // By index. One that was never made or adopted is a constant.
  const Sizes& all() const { return symbols_; }

  // Returns those that are new. An equation that gives one symbol in terms of others also replaces it.
  std::vector<Condition> assume(std::span<const Condition> conditions);
  const std::vector<Condition>& conditions() const { return conditions_; }

  // Without the symbols that have been replaced.
  Size simplified(const Size& size) const;
  int replacement_count() const { return replacement_count_; }

 private:
  void solve(const Size& zero);

  Sizes symbols_;
  Sizes replacements_;
  int replacement_count_ = 0;
  std::vector<Condition> conditions_;
  std::unordered_map<const Polynomial*, unsigned> known_;  // a bit for each relation that holds of the form
};

}  // namespace torchtrace
