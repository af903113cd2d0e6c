#include "sizes/size.h"

#include <algorithm>

#include "sizes/conditions.h"

namespace torchtrace {
namespace {

// A model repeats a few dozen computations in every layer.
const Polynomial* combine_remembering(SizeOp op, const Size& left, const Size& right) {
  struct Entry {
    SizeOp op;
    Size left;
    Size right;
    const Polynomial* result = nullptr;
  };
  constexpr int kBits = 9;
  thread_local std::vector<Entry> recent(1 << kBits);
  auto hash = static_cast<std::uint64_t>(op);
  for (const Size& size : {left, right}) {
    const std::uint64_t bits =
        size.is_constant() ? size.hint() : reinterpret_cast<std::intptr_t>(size.form());
    hash = (hash + bits) * 0x9e3779b97f4a7c15;
  }
  Entry& entry = recent[hash >> (64 - kBits)];
  if (entry.result == nullptr || entry.op != op || entry.left != left || entry.right != right) {
    const auto form_of = [](const Size& size) {
      return size.is_constant() ? form_of_constant(size.hint()) : size.form();
    };
    entry = {op, left, right, combine(op, form_of(left), form_of(right))};
  }
  return entry.result;
}

struct Text {
  std::string text;
  int looseness = 0;  // 1 for a product, 2 for a quotient, 3 for a sum

  std::string within(int loosest) const { return looseness > loosest ? "(" + text + ")" : text; }
};

Text join(SizeOp op, const Text& left, const Text& right) {
  switch (op) {
    case SizeOp::Add:
      return {left.text + (right.text[0] == '-' ? " - " + right.text.substr(1) : " + " + right.text), 3};
    case SizeOp::Multiply: return {(left.text == "-1" ? "-" : left.within(1) + "*") + right.within(1), 1};
    case SizeOp::FloorDivide:
    case SizeOp::Modulo: {
      // Parentheses keep a leading minus from passing for a subtraction.
      const std::string dividend = left.text[0] == '-' ? "(" + left.text + ")" : left.within(1);
      return {dividend + (op == SizeOp::Modulo ? "%" : "//") + right.within(0), 2};
    }
    default: return {(op == SizeOp::Min ? "min(" : "max(") + left.text + ", " + right.text + ")"};
  }
}

}  // namespace

int Size::symbol() const {
  if (form_ == nullptr || form_->terms.size() != 1) return -1;
  const Monomial& term = form_->terms[0];
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors[0]->symbol : -1;
}

std::int64_t Size::evaluate(SymbolValues symbols) const {
  return fold(
      *form_, [](std::int64_t constant) { return constant; },
      [&](const Atom& atom) { return symbols[atom.symbol]; },
      [](SizeOp op, std::int64_t left, std::int64_t right) { return compute(op, left, right); });
}

Size combine(SizeOp op, const Size& left, const Size& right) {
  const std::int64_t hint = compute(op, left.hint(), right.hint());
  if (left.is_constant() && right.is_constant()) return hint;
  if ((op == SizeOp::FloorDivide || op == SizeOp::Modulo) && is_equal(right, 0)) return 0;
  const Polynomial* form = combine_remembering(op, left, right);
  return {hint, form->terms.empty() || form->terms[0].factors.empty() ? nullptr : form};
}

Size product_of(std::span<const Size> sizes) {
  Size product = 1;
  for (const Size& size : sizes) product *= size;
  return product;
}

std::vector<std::int64_t> hints_of(std::span<const Size> sizes) {
  std::vector<std::int64_t> hints(sizes.size());
  std::ranges::transform(sizes, hints.begin(), &Size::hint);
  return hints;
}

std::vector<int> symbols_in(const Size& size) {
  std::vector<int> symbols;
  if (size.is_constant()) return symbols;
  fold(
      *size.form(), [](std::int64_t) { return 0; },
      [&](const Atom& atom) { return symbols.emplace_back(atom.symbol); },
      [](SizeOp, int, int) { return 0; });
  return symbols;
}

std::string to_string(const Size& size) {
  if (size.is_constant()) return std::to_string(size.hint());
  const auto constant = [](std::int64_t value) { return Text{std::to_string(value)}; };
  const auto symbol = [](const Atom& atom) {
    return Text{(atom.is_size ? "s" : "n") + std::to_string(atom.symbol)};
  };
  return fold(*size.form(), constant, symbol, join).text;
}

}  // namespace torchtrace
