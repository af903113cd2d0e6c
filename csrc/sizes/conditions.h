// Comparing sizes. What their ranges don't decide, the hints do, and the answer becomes a condition: whatever
// was worked out from it holds only for the calls that meet it.
#pragma once

#include <span>
#include <vector>

#include "sizes/size.h"

namespace torchtrace {

struct Condition {
  enum class Relation : std::uint8_t { Zero, NotZero, NotNegative };
  Size size;
  Relation relation;

  bool holds_at(SymbolValues symbols) const;
  // Whether the range of the size leaves it no way to fail.
  bool is_certain() const;
  bool operator==(const Condition&) const = default;
};

// A condition as a person would write it, with each term on the side where it is positive.
struct Sides {
  Size left;
  const char* sign;  // "==", "!=", ">=" or "<="
  Size right;
};
// The sides' hints mean nothing.
Sides sides_of(const Condition& condition);
std::string to_string(const Condition& condition);

// While it lives, it collects what this thread's comparisons assume.
class Assumptions {
 public:
  Assumptions();
  ~Assumptions();
  Assumptions(const Assumptions&) = delete;
  Assumptions& operator=(const Assumptions&) = delete;

  std::vector<Condition> conditions;

 private:
  Assumptions* outer_;
};

// These throw std::logic_error if they need a condition and nothing collects it.
bool is_equal(const Size& left, const Size& right);
bool is_at_most(const Size& left, const Size& right);
inline bool is_less(const Size& left, const Size& right) { return !is_at_most(right, left); }
bool are_equal(std::span<const Size> left, std::span<const Size> right);

// The hint, assuming that the size keeps it.
inline std::int64_t fixed(const Size& size) {
  is_equal(size, size.hint());
  return size.hint();
}

// As the size of a tensor: either a constant or at least 2, since 0 and 1 change strides and broadcasting.
inline Size settled(const Size& size) { return size.hint() >= 2 && is_at_most(2, size) ? size : fixed(size); }

}  // namespace torchtrace
