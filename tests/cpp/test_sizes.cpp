#include <random>

#include "catch.h"
#include "sizes/symbols.h"

namespace torchtrace {
namespace {

std::string text_of(const std::vector<Condition>& conditions) {
  std::string text;
  for (const Condition& condition : conditions) text += (text.empty() ? "" : "; ") + to_string(condition);
  return text;
}

}  // namespace

TEST_CASE("equal sizes are spelled alike") {
  Symbols symbols;
  const Size a = symbols.make(6, true);
  const Size b = symbols.make(4, true);
  CHECK((a + 1) * b - b == a * b);
  CHECK(a - a == 0);
  CHECK((a + 1) * b * 64 / ((a + 1) * b) == 64);
  CHECK((4 * a + 2) / 4 == a);
  CHECK((4 * a + 3) % 2 == 1);
  CHECK(combine(SizeOp::Max, a * b, a) == a * b);
  CHECK(to_string((2 * a + 6) / 4) == "(s0 + 1)//2 + 1");
  CHECK(to_string(3 - a) == "-s0 + 3");
}

TEST_CASE("a comparison becomes a condition only if the ranges don't decide it") {
  Symbols symbols;
  const Size a = symbols.make(6, true);
  const Size b = symbols.make(4, true);
  const Assumptions assumed;
  CHECK(is_less(a, a * b));
  CHECK(is_at_most(a, std::numeric_limits<std::int64_t>::max()));
  CHECK_FALSE(is_less(std::numeric_limits<std::int64_t>::max(), 0));
  CHECK(is_less(a - 3, std::numeric_limits<std::int64_t>::max()));
  CHECK_FALSE(is_equal(a, 1));
  CHECK_FALSE(is_equal(2 * a, 2 * b + 1));
  CHECK(assumed.conditions.empty());
  CHECK(is_less(9, 2 * a));
  CHECK(is_at_most(b, 100));
  CHECK(is_equal(a, b + 2));
  CHECK(text_of(assumed.conditions) == "s0 >= 5; s1 <= 100; s1 == s0 - 2");
}

TEST_CASE("a condition that nothing would check is an error") {
  CHECK_THROWS_AS(is_less(Symbols().make(6, true), 9), std::logic_error);
}

TEST_CASE("an equation replaces a symbol") {
  Symbols symbols;
  const Size past = symbols.make(6, true);
  const Size total = symbols.make(7, true);
  const Assumptions assumed;
  is_equal(past + 1, total);
  CHECK(symbols.assume(assumed.conditions).size() == 1);
  CHECK(symbols.assume(assumed.conditions).empty());
  CHECK(symbols.simplified(2 * total) == 2 * past + 2);
}

TEST_CASE("random expressions keep their values, and stay in their ranges") {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto below = [&](std::size_t end) { return static_cast<std::int64_t>(random() % end); };
  for (int round = 0; round < 300; ++round) {
    Symbols symbols;
    Sizes sizes = {symbols.make(5, true), symbols.make(12, true), symbols.make(-3, false), below(9) - 3,
                   below(7) + 1};
    std::vector<std::int64_t> values = {2 + below(30), 2 + below(30), below(41) - 20, sizes[3].hint(),
                                        sizes[4].hint()};
    const Assumptions assumed;
    for (int step = 0; step < 7; ++step) {
      const auto op = static_cast<SizeOp>(below(6));
      const std::int64_t left = below(sizes.size());
      const std::int64_t right = below(sizes.size());
      if (sizes[right].hint() == 0 || values[right] == 0) continue;
      const Size size = sizes.emplace_back(combine(op, sizes[left], sizes[right]));
      const std::int64_t value = values.emplace_back(compute(op, values[left], values[right]));
      CAPTURE(round, to_string(size));
      REQUIRE(size.at(values) == value);
      if (size.is_constant()) continue;
      REQUIRE(size.form()->range.lowest <= static_cast<double>(value));
      REQUIRE(size.form()->range.highest >= static_cast<double>(value));
    }
  }
}

}  // namespace torchtrace
