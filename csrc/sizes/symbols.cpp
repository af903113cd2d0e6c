#include "sizes/symbols.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace torchtrace {

Size Symbols::make(std::int64_t hint, bool is_size) {
  adopt({hint, form_of_symbol(static_cast<int>(symbols_.size()), is_size)});
  return symbols_.back();
}

void Symbols::adopt(const Size& symbol) {
  const std::size_t index = symbol.symbol();
  if (index >= symbols_.size()) {
    symbols_.resize(index + 1);
    replacements_.resize(index + 1);
  }
  if (symbols_[index].is_constant()) symbols_[index] = replacements_[index] = symbol;
}

std::vector<Condition> Symbols::assume(std::span<const Condition> conditions) {
  std::vector<Condition> added;
  for (Condition condition : conditions) {
    condition.size = simplified(condition.size);
    if (condition.is_certain()) continue;
    unsigned& known = known_[condition.size.form()];
    const unsigned bit = 1U << static_cast<int>(condition.relation);
    if ((std::exchange(known, known | bit) & bit) != 0) continue;
    added.push_back(conditions_.emplace_back(condition));
    if (condition.relation == Condition::Relation::Zero) solve(condition.size);
  }
  return added;
}

Size Symbols::simplified(const Size& size) const {
  if (size.is_constant() || replacement_count_ == 0) return size;
  const auto symbol = [&](const Atom& atom) {
    const Size& replacement = replacements_.at(atom.symbol);
    return replacement == symbols_[atom.symbol] ? replacement : simplified(replacement);
  };
  const Assumptions already_made;  // of divisors
  return fold(
      *size.form(), [](std::int64_t constant) { return Size(constant); }, symbol,
      [](SizeOp op, const Size& left, const Size& right) { return combine(op, left, right); });
}

// Prefers to keep the symbols of sizes, whose ranges are known, and to keep sums free of subtractions.
void Symbols::solve(const Size& zero) {
  const std::vector<int> used = symbols_in(zero);
  std::optional<std::tuple<bool, bool, int>> best;
  Size solution;
  for (const Monomial& term : zero.form()->terms) {
    if (term.factors.size() != 1 || (term.coefficient != 1 && term.coefficient != -1)) continue;
    const Atom& atom = *term.factors[0];
    if (std::ranges::count(used, atom.symbol) != 1) continue;
    const Size value = symbols_.at(atom.symbol) - zero * term.coefficient;
    const std::tuple merit{!atom.is_size, value.is_constant() || value.form()->range.lowest >= 2,
                           atom.symbol};
    if (best && merit < *best) continue;
    best = merit;
    solution = value;
  }
  if (!best) return;
  replacements_[std::get<int>(*best)] = solution;
  ++replacement_count_;
}

}  // namespace torchtrace
