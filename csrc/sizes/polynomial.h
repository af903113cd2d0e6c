// The shape of a size expression: an integer polynomial over symbols and opaque terms.
#pragma once

#include <cstdint>
#include <vector>

namespace torchtrace {

struct Polynomial;

enum class SizeOp : std::uint8_t { Add, Multiply, FloorDivide, Modulo, Min, Max };

// Either end may be infinite.
struct Interval {
  double lowest;
  double highest;
};

struct Atom {
  int symbol = -1;       // if it is none, this is `op` of `left` and `right`
  bool is_size = false;  // a symbol that is at least 2
  SizeOp op{};
  const Polynomial* left = nullptr;
  const Polynomial* right = nullptr;
  int age = 0;  // orders the factors of a term
  Interval range{};
};

struct Monomial {
  std::int64_t coefficient;
  std::vector<const Atom*> factors;  // youngest first
};

// Polynomials and atoms are interned, so equal ones have one address. They hold no value of any symbol, so
// programs share them, and they are never freed.
struct Polynomial {
  std::vector<Monomial> terms;  // the leading one first
  Interval range{};
};

// Any thread may call these.
const Polynomial* form_of_constant(std::int64_t value);
const Polynomial* form_of_symbol(int index, bool is_size);
// The divisor of FloorDivide and Modulo is taken not to be 0.
const Polynomial* combine(SizeOp op, const Polynomial* left, const Polynomial* right);

// Rounds down as Python does, wraps around, and gives 0 for a divisor of 0.
inline std::int64_t compute(SizeOp op, std::int64_t left, std::int64_t right) {
  const auto wrapping = [](std::int64_t value) { return static_cast<std::uint64_t>(value); };
  switch (op) {
    case SizeOp::Add: return static_cast<std::int64_t>(wrapping(left) + wrapping(right));
    case SizeOp::Multiply: return static_cast<std::int64_t>(wrapping(left) * wrapping(right));
    case SizeOp::Min: return left < right ? left : right;
    case SizeOp::Max: return left < right ? right : left;
    default: break;
  }
  if (right == 0 || right == -1) return op == SizeOp::Modulo ? 0 : compute(SizeOp::Multiply, left, right);
  const bool rounds_up = left % right != 0 && (left < 0) != (right < 0);
  return op == SizeOp::Modulo ? left % right + (rounds_up ? right : 0) : left / right - (rounds_up ? 1 : 0);
}

// Computes the form with constant(std::int64_t), symbol(const Atom&) and apply(SizeOp, left, right).
template <typename Constant, typename Symbol, typename Apply>
auto fold(const Polynomial& form, const Constant& constant, const Symbol& symbol, const Apply& apply)
    -> decltype(constant(0)) {
  const auto of_atom = [&](const Atom& atom) {
    if (atom.symbol >= 0) return symbol(atom);
    const auto left = fold(*atom.left, constant, symbol, apply);
    return apply(atom.op, left, fold(*atom.right, constant, symbol, apply));
  };
  const auto of_term = [&](const Monomial& term) {
    const bool starts_with_factor = term.coefficient == 1 && !term.factors.empty();
    auto factor = term.factors.rbegin();
    auto product = starts_with_factor ? of_atom(**factor++) : constant(term.coefficient);
    for (; factor != term.factors.rend(); ++factor)
      product = apply(SizeOp::Multiply, product, of_atom(**factor));
    return product;
  };
  if (form.terms.empty()) return constant(0);
  auto sum = of_term(form.terms[0]);
  for (std::size_t i = 1; i < form.terms.size(); ++i) sum = apply(SizeOp::Add, sum, of_term(form.terms[i]));
  return sum;
}

}  // namespace torchtrace
