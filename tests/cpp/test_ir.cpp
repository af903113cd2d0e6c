#include "ir/text.h"
#include "ir/verifier.h"
#include "optimize/passes.h"
// Last, for its CHECK.
#include "catch.h"

namespace torchtrace::ir {
namespace {

std::string canonical(const std::string& text) { return to_string(parse(text)); }

std::string after(void (*pass)(Function&), const std::string& text) {
  Function function = parse(text);
  verify(function);
  pass(function);
  verify(function);
  return to_string(function);
}

std::string broken_rule(const std::string& text) {
  try {
    verify(parse(text));
    return "";
  } catch (const std::logic_error& error) {
    return error.what();
  }
}

const std::string kInput = "%0: float32[4] = input; ";

}  // namespace

TEST_CASE("the IR's text survives a round trip") {
  const std::string text =
      "symbols s0 = 8, n1 = 3\n"
      "%0: float32[s0, 4] requires_grad = input\n"
      "%1: int64 is n1 = input\n"
      "%2: int64 is s0//2 + 1 = size\n"
      "%3: float32[4, s0] strides [1, 4] = view aten::t %0\n"
      "%4: float32[4] at 4*n1 = view aten::select.int %0, 0, n1\n"
      "%5: float32[s0, 4] = aten::mul.Tensor %0, -2.5e-07\n"
      "%6: float32[2*s0, 4] = aten::cat [%0, %5], 0\n"
      "%7: float32[s0, 2] = effect aten::rand [s0, 2], None, None, \"cpu\", False\n"
      "store aten::add_.Tensor %5, %2, 1\n"
      "%8: float32[s0, 4] requires_grad non_leaf = eager aten::gelu %0, \"tanh\"\n"
      "exit 6 %5 checking %8\n"
      "%9: bfloat16[] on \"cuda:1\" = python 7 %8, %1\n"
      "%10: float32[1, s0, 4] = retype %5\n"
      "exit 7 checking %9, %10\n"
      "return %9, %6\n";
  CHECK(canonical(text) == text);
  CHECK(broken_rule(text).empty());
}

TEST_CASE("the IR's parser says where the text is wrong") {
  for (const char* text :
       {"%1: float32[4] = input", "%0: float33[4] = input", "%0: float32[s0] = input", "return %0",
        "%0: float32[4] = aten::nothing", "%0: float32[4] = aten::sin", "symbols x = 1"}) {
    CHECK_THROWS_AS(parse(text), ParseError);
  }
  CHECK_THROWS_WITH(parse("%0: float32[4] = input\nreturn %0 %0"),
                    "expected the end of the statement at line 2, column 11");
}

TEST_CASE("the IR's verifier names the rule that is broken") {
  CHECK(broken_rule(kInput + "%1: float32[4] = aten::sin %1").ends_with("used before it is defined"));
  CHECK(broken_rule(kInput + "aten::sin_ %0").ends_with("only a store writes"));
  CHECK(broken_rule(kInput + "store aten::sin %0").ends_with("a store writes to its first operand"));
  CHECK(broken_rule(kInput + "%1: float32[4] = view aten::sin %0").ends_with("calls a view operator"));
  CHECK(broken_rule(kInput + "python 1 %0; %1: float32[4] = aten::sin %0")
            .ends_with("a real call and a stretch"));
}

TEST_CASE("dead code goes from the IR, and effects stay") {
  CHECK(after(eliminate_dead_code, kInput + "%1: float32[4] = aten::sin %0; %2: float32[4] = view aten::t %1;"
                                            "%3: float32[4] = aten::cos %0; return %3") ==
        canonical(kInput + "%1: float32[4] = aten::cos %0; return %1"));
  for (const char* kept : {"%1: float32[4] = effect aten::sin %0", "store aten::sin_ %0",
                           "%1: float32[4] = eager aten::sin %0", "%1: float32[4] = aten::sin %0; exit 1 %1",
                           "%1: float64 = input; %2: float32[4] = aten::clamp_min %0, %1"}) {
    CHECK(after(eliminate_dead_code, kInput + kept) == canonical(kInput + kept));
  }
}

TEST_CASE("a repeated instruction is shared") {
  CHECK(after(share_repeats, kInput + "%1: float32[4] = aten::sin %0; %2: float32[4] = aten::sin %0;"
                                      "%3: float32[4] = aten::mul.Tensor %1, %2; return %3") ==
        canonical(kInput +
                  "%1: float32[4] = aten::sin %0; %2: float32[4] = aten::mul.Tensor %1, %1; return %2"));
}

TEST_CASE("a repeat stays if anything could tell the two apart") {
  const std::string first = kInput + "%1: float32[4] = aten::sin %0; ";
  const std::string use = "%3: float32[4] = aten::mul.Tensor %1, %2; return %3";
  const std::vector<std::string> endings = {
      "store aten::cos_ %0; %2: float32[4] = aten::sin %0; " + use,
      "exit 1; %2: float32[4] = aten::sin %0; " + use,
      "%2: float32[4] = aten::sin %0; store aten::cos_ %1; " + use,
      "%2: float32[4] = aten::sin %0; store aten::cos_ %2; " + use,
      "%2: float32[4] = effect aten::sin %0; " + use,
      "%2: float32[4] = aten::sin %0; %3: float32[4] = view aten::t %2; return %1, %3"};
  for (const std::string& ending : endings) {
    const std::string text = first + ending;
    CHECK(after(share_repeats, text) == canonical(text));
  }
}

}  // namespace torchtrace::ir
