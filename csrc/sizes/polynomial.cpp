#include "sizes/polynomial.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <mutex>
#include <numeric>
#include <optional>
#include <tuple>

namespace torchtrace {
namespace {

using Terms = std::vector<Monomial>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// No tensor has a longer dimension.
constexpr double kLargestSize = 0x1p60;

bool is_younger(const Atom* left, const Atom* right) { return left->age > right->age; }

// By degree and then by factors: an order that multiplication keeps, as long division needs.
bool leads(const Monomial& left, const Monomial& right) {
  if (left.factors.size() != right.factors.size()) return left.factors.size() > right.factors.size();
  return std::ranges::lexicographical_compare(left.factors, right.factors, is_younger);
}

Terms sum(Terms terms, const Terms& more = {}) {
  terms.insert(terms.end(), more.begin(), more.end());
  std::ranges::sort(terms, leads);
  Terms collected;
  for (Monomial& term : terms) {
    if (collected.empty() || collected.back().factors != term.factors) {
      collected.push_back(std::move(term));
    } else {
      collected.back().coefficient = compute(SizeOp::Add, collected.back().coefficient, term.coefficient);
    }
  }
  std::erase_if(collected, [](const Monomial& term) { return term.coefficient == 0; });
  return collected;
}

Terms product(const Terms& left, const Terms& right) {
  Terms terms;
  for (const Monomial& x : left) {
    for (const Monomial& y : right) {
      terms.push_back({compute(SizeOp::Multiply, x.coefficient, y.coefficient), {}});
      std::ranges::merge(x.factors, y.factors, std::back_inserter(terms.back().factors), is_younger);
    }
  }
  return sum(std::move(terms));
}

Terms negated(const Terms& terms) { return product(terms, {{-1, {}}}); }

std::optional<Terms> exact_quotient(Terms dividend, const Terms& divisor) {
  Terms quotient;
  while (!dividend.empty()) {
    const Monomial& top = dividend[0];
    if (divisor.empty() || compute(SizeOp::Modulo, top.coefficient, divisor[0].coefficient) != 0 ||
        !std::ranges::includes(top.factors, divisor[0].factors, is_younger)) {
      return std::nullopt;
    }
    Monomial part{compute(SizeOp::FloorDivide, top.coefficient, divisor[0].coefficient), {}};
    std::ranges::set_difference(top.factors, divisor[0].factors, std::back_inserter(part.factors),
                                is_younger);
    dividend = sum(std::move(dividend), negated(product({part}, divisor)));
    quotient.push_back(std::move(part));
  }
  return quotient;
}

Interval times(Interval left, Interval right) {
  const auto corner = [](double x, double y) { return x == 0 || y == 0 ? 0 : x * y; };
  const auto [lowest, highest] =
      std::minmax({corner(left.lowest, right.lowest), corner(left.lowest, right.highest),
                   corner(left.highest, right.lowest), corner(left.highest, right.highest)});
  return {lowest, highest};
}

// Counts each atom from its lowest value where it has one, which shows that s0*s1 - s0 is positive.
Interval range_of(const Terms& terms) {
  const auto start_of = [](const Atom* atom) {
    return std::abs(atom->range.lowest) < 1e6 ? atom->range.lowest : 0;
  };
  Terms shifted;
  for (const Monomial& term : terms) {
    Terms expanded = {{term.coefficient, {}}};
    for (const Atom* atom : term.factors)
      expanded = product(expanded, {{1, {atom}}, {static_cast<std::int64_t>(start_of(atom)), {}}});
    shifted = sum(std::move(shifted), expanded);
  }
  Interval total{0, 0};
  for (const Monomial& term : shifted) {
    Interval range{static_cast<double>(term.coefficient), static_cast<double>(term.coefficient)};
    for (const Atom* atom : term.factors)
      range = times(range, {atom->range.lowest - start_of(atom), atom->range.highest - start_of(atom)});
    total = {total.lowest + range.lowest, total.highest + range.highest};
  }
  return total;
}

Interval range_of(const Atom& atom) {
  if (atom.symbol >= 0) return atom.is_size ? Interval{2, kLargestSize} : Interval{-kInfinity, kInfinity};
  const Interval left = atom.left->range;
  const Interval right = atom.right->range;
  if (atom.op == SizeOp::Min)
    return {std::min(left.lowest, right.lowest), std::min(left.highest, right.highest)};
  if (atom.op == SizeOp::Max)
    return {std::max(left.lowest, right.lowest), std::max(left.highest, right.highest)};
  if (right.lowest < 1) return {-kInfinity, kInfinity};
  if (atom.op == SizeOp::Modulo) return {0, right.highest - 1};
  return {std::floor(left.lowest / (left.lowest < 0 ? right.lowest : right.highest)),
          left.highest < 0 ? -1 : std::floor(left.highest / right.lowest)};
}

class Table {
 public:
  const Polynomial* intern(const Terms& terms) {
    std::vector<std::int64_t> key;
    for (const Monomial& term : terms) {
      key.insert(key.end(), {term.coefficient, std::ssize(term.factors)});
      for (const Atom* atom : term.factors) key.push_back(atom->age);
    }
    const std::scoped_lock lock(mutex_);
    const auto [entry, is_new] = forms_.try_emplace(std::move(key));
    if (is_new) entry->second = {terms, range_of(terms)};
    return &entry->second;
  }

  Terms intern(const Atom& atom) {
    const std::scoped_lock lock(mutex_);
    const auto [entry, is_new] =
        atoms_.try_emplace({atom.symbol, atom.is_size, atom.op, atom.left, atom.right}, atom);
    if (is_new) {
      entry->second.age = static_cast<int>(atoms_.size());
      entry->second.range = range_of(atom);
    }
    return {{1, {&entry->second}}};
  }

 private:
  std::mutex mutex_;
  std::map<std::vector<std::int64_t>, Polynomial> forms_;
  std::map<std::tuple<int, bool, SizeOp, const Polynomial*, const Polynomial*>, Atom> atoms_;
};

Table& table() {
  static auto* const instance = new Table;
  return *instance;
}

Terms opaque(SizeOp op, const Polynomial* left, const Polynomial* right) {
  return table().intern(Atom{.op = op, .left = left, .right = right});
}

// Takes out what the divisor divides, and leaves an atom for the rest.
Terms divide_by_constant(SizeOp op, const Terms& dividend, std::int64_t divisor) {
  Terms whole;
  Terms rest;
  std::int64_t common = divisor;
  for (const Monomial& term : dividend) {
    const bool is_split = term.factors.empty() || term.coefficient % divisor == 0;
    const std::int64_t left =
        is_split ? compute(SizeOp::Modulo, term.coefficient, divisor) : term.coefficient;
    if (is_split) whole.push_back({compute(SizeOp::FloorDivide, term.coefficient, divisor), term.factors});
    rest.push_back({left, term.factors});
    common = std::gcd(common, left);
  }
  const Polynomial* remainder = table().intern(sum(rest));
  if (remainder->range.lowest >= 0 && remainder->range.highest < static_cast<double>(divisor))
    return op == SizeOp::Modulo ? remainder->terms : sum(whole);
  const Terms atom = opaque(op, table().intern(*exact_quotient(remainder->terms, {{common, {}}})),
                            form_of_constant(divisor / common));
  return op == SizeOp::Modulo ? product(atom, {{common, {}}}) : sum(whole, atom);
}

Terms combined(SizeOp op, const Polynomial* left, const Polynomial* right) {
  if (op == SizeOp::Add) return sum(left->terms, right->terms);
  if (op == SizeOp::Multiply) return product(left->terms, right->terms);
  if (op == SizeOp::Min || op == SizeOp::Max) {
    const Interval lead = range_of(sum(left->terms, negated(right->terms)));
    if (lead.lowest < 0 && lead.highest > 0) return opaque(op, left, right);
    return (lead.lowest >= 0) == (op == SizeOp::Max) ? left->terms : right->terms;
  }
  if (std::optional<Terms> quotient = exact_quotient(left->terms, right->terms))
    return op == SizeOp::Modulo ? Terms() : *std::move(quotient);
  if (right->range.lowest > 0 && right->terms[0].factors.empty())
    return divide_by_constant(op, left->terms, right->terms[0].coefficient);
  return opaque(op, left, right);
}

}  // namespace

const Polynomial* form_of_constant(std::int64_t value) { return table().intern(sum({{value, {}}})); }

const Polynomial* form_of_symbol(int index, bool is_size) {
  return table().intern(table().intern(Atom{.symbol = index, .is_size = is_size}));
}

const Polynomial* combine(SizeOp op, const Polynomial* left, const Polynomial* right) {
  return table().intern(combined(op, left, right));
}

}  // namespace torchtrace
