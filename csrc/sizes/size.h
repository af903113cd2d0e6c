// An integer that may change from call to call. It has a hint: its value on the call in hand.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "sizes/polynomial.h"

namespace torchtrace {

// The value of each symbol, on one call.
using SymbolValues = std::span<const std::int64_t>;

class Size {
 public:
  Size(std::int64_t constant = 0) : hint_(constant) {}  // NOLINT(google-explicit-constructor)
  Size(std::int64_t hint, const Polynomial* form) : hint_(hint), form_(form) {}

  std::int64_t hint() const { return hint_; }
  // Null for a constant.
  const Polynomial* form() const { return form_; }
  bool is_constant() const { return form_ == nullptr; }
  // The index of the symbol that this is, or -1.
  int symbol() const;
  std::int64_t at(SymbolValues symbols) const { return form_ == nullptr ? hint_ : evaluate(symbols); }

  // Whether they are the same expression. For their values, see conditions.h.
  friend bool operator==(const Size& left, const Size& right) {
    return left.form_ == right.form_ && (left.form_ != nullptr || left.hint_ == right.hint_);
  }

 private:
  std::int64_t evaluate(SymbolValues symbols) const;

  std::int64_t hint_;
  const Polynomial* form_ = nullptr;
};

using Sizes = std::vector<Size>;

// A divisor that is not a constant is assumed not to be 0.
Size combine(SizeOp op, const Size& left, const Size& right);

inline Size operator+(const Size& left, const Size& right) {
  if (left.is_constant() && right.is_constant()) return compute(SizeOp::Add, left.hint(), right.hint());
  return combine(SizeOp::Add, left, right);
}
inline Size operator*(const Size& left, const Size& right) {
  if (left.is_constant() && right.is_constant()) return compute(SizeOp::Multiply, left.hint(), right.hint());
  return combine(SizeOp::Multiply, left, right);
}
inline Size operator-(const Size& size) { return size * -1; }
inline Size operator-(const Size& left, const Size& right) { return left + -right; }
// These two round down, as Python's do.
inline Size operator/(const Size& left, const Size& right) {
  return combine(SizeOp::FloorDivide, left, right);
}
inline Size operator%(const Size& left, const Size& right) { return combine(SizeOp::Modulo, left, right); }
inline Size& operator+=(Size& left, const Size& right) { return left = left + right; }
inline Size& operator*=(Size& left, const Size& right) { return left = left * right; }
inline Size ceil_divide(const Size& left, const Size& right) { return (left + right - 1) / right; }

Size product_of(std::span<const Size> sizes);
std::vector<std::int64_t> hints_of(std::span<const Size> sizes);
// The indices of the symbols in it, with repeats.
std::vector<int> symbols_in(const Size& size);

// In Python's syntax, as in "4*s0 + (n1 + 1)//2". The symbols of sizes are s0, s1, and others n0, n1.
std::string to_string(const Size& size);

}  // namespace torchtrace
