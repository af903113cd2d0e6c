#include "sizes/conditions.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace torchtrace {
namespace {

using Relation = Condition::Relation;

thread_local Assumptions* collector = nullptr;

bool is_true_of(std::int64_t value, Relation relation) {
  return relation == Relation::NotNegative ? value >= 0 : (value == 0) == (relation == Relation::Zero);
}

std::int64_t constant_term(const Size& size) {
  const Monomial& last = size.form()->terms.back();
  return last.factors.empty() ? last.coefficient : 0;
}

// As the end of x[1:] is. Subtracting from it could overflow.
constexpr std::int64_t kHuge = std::int64_t{1} << 61;
bool is_huge(const Size& size) { return size.is_constant() && (size.hint() > kHuge || size.hint() < -kHuge); }

void assume(Condition condition) {
  if (condition.is_certain()) return;
  // In lowest terms, so that repeats are recognised. Rounding the constant down keeps an inequality exact.
  Size& size = condition.size;
  std::int64_t common = 0;
  for (const Monomial& term : size.form()->terms) {
    if (!term.factors.empty()) common = std::gcd(common, term.coefficient);
  }
  if (condition.relation != Relation::NotNegative) {
    if (constant_term(size) % common != 0) return;
    if (size.form()->terms[0].coefficient < 0) common = -common;
  }
  size = size / common;
  if (collector == nullptr) throw std::logic_error("nothing would check that " + to_string(condition));
  if (std::ranges::count(collector->conditions, condition) == 0) collector->conditions.push_back(condition);
}

}  // namespace

bool Condition::holds_at(SymbolValues symbols) const { return is_true_of(size.at(symbols), relation); }

bool Condition::is_certain() const {
  if (size.is_constant()) return true;
  const Interval range = size.form()->range;
  if (relation == Relation::NotNegative) return range.lowest >= 0;
  return relation == Relation::NotZero && (range.lowest > 0 || range.highest < 0);
}

Sides sides_of(const Condition& condition) {
  Size positive;
  Size negative;
  const auto size_of = [](const Monomial& term) {
    const auto constant = [](std::int64_t value) { return form_of_constant(value); };
    const auto symbol = [](const Atom& atom) { return form_of_symbol(atom.symbol, atom.is_size); };
    const auto apply = [](SizeOp op, const Polynomial* left, const Polynomial* right) {
      return combine(op, left, right);
    };
    return Size(0, fold(Polynomial{{term}}, constant, symbol, apply));
  };
  for (const Monomial& term : condition.size.form()->terms) {
    if (!term.factors.empty()) (term.coefficient > 0 ? positive : negative) += size_of(term);
  }
  const std::int64_t constant = constant_term(condition.size);
  const Relation relation = condition.relation;
  if (relation == Relation::NotNegative && positive == 0) return {-negative, "<=", constant};
  const char* sign = relation == Relation::NotNegative ? ">=" : relation == Relation::Zero ? "==" : "!=";
  return {positive, sign, -negative - constant};
}

std::string to_string(const Condition& condition) {
  const auto [left, sign, right] = sides_of(condition);
  return to_string(left) + " " + sign + " " + to_string(right);
}

Assumptions::Assumptions() : outer_(std::exchange(collector, this)) {}
Assumptions::~Assumptions() { collector = outer_; }

bool is_equal(const Size& left, const Size& right) {
  if (left == right) return true;
  if (is_huge(left) || is_huge(right)) return is_at_most(left, right) && is_at_most(right, left);
  const bool answer = left.hint() == right.hint();
  assume({left - right, answer ? Relation::Zero : Relation::NotZero});
  return answer;
}

bool is_at_most(const Size& left, const Size& right) {
  const bool answer = left.hint() <= right.hint();
  if (left.is_constant() && right.is_constant()) return answer;
  if (is_huge(left) || is_huge(right)) {
    const Size& other = is_huge(left) ? right : left;
    const bool is_bound_positive = (is_huge(left) ? left : right).hint() > 0;
    const bool keeps_clear = is_bound_positive ? is_less(other, kHuge) : is_less(-kHuge, other);
    if (!keeps_clear) fixed(other - other.hint());
    return answer;
  }
  assume({answer ? right - left : left - right - 1, Relation::NotNegative});
  return answer;
}

bool are_equal(std::span<const Size> left, std::span<const Size> right) {
  if (left.size() != right.size()) return false;
  // One difference settles it, and the sizes before that one need not be tied to each other.
  const auto [x, y] = std::ranges::mismatch(left, right, {}, &Size::hint, &Size::hint);
  return x != left.end() ? is_equal(*x, *y) : std::ranges::equal(left, right, is_equal);
}

}  // namespace torchtrace
