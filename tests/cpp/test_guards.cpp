#include <array>

#include "catch.h"
#include "guards/checker.h"
#include "guards/explain.h"
#include "python/parameters.h"

namespace torchtrace {
namespace {

using Kind = Source::Kind;

// Guards that L['d'] is a dict whose 'k' is 2 and which has no 'other'.
std::shared_ptr<GuardSet> dict_guards() {
  auto guards = std::make_shared<GuardSet>();
  const SourceId dict = guards->add({.kind = Kind::Argument});
  guards->labels[dict] = "L['d']";
  (*guards)[dict].type = &PyDict_Type;
  const SourceId item = guards->add({.kind = Kind::DictItem, .base = dict, .object = "k"_py});
  (*guards)[item].type = &PyLong_Type;
  (*guards)[item].constant = make_int(2);
  (*guards)[guards->add({.kind = Kind::DictItem, .base = dict, .object = "other"_py})].is_absent = true;
  return guards;
}

bool holds(Checker& checker, PyObject* argument) {
  return checker.check({&argument, 1}, Modes()).get() != nullptr;
}

}  // namespace

TEST_CASE("constants that compare equal are told apart") {
  const auto same = [](const char* left, const char* right) {
    return is_same_constant(evaluate(left), evaluate(right));
  };
  CHECK(same("float('nan')", "float('nan')"));
  CHECK(same("10**30", "10**30"));
  CHECK_FALSE(same("0.0", "-0.0"));
  CHECK_FALSE(same("1", "True"));
  CHECK_FALSE(same("range(0)", "range(3, 3)"));
}

TEST_CASE("a checker notices each change to an object that it has learned") {
  Checker checker(dict_guards(), {1});
  const Ref dict = evaluate("{'k': 2}");
  for (int round = 0; round < 4; ++round) {
    CHECK(holds(checker, dict));
    CHECK(holds(checker, dict));
    check(PyDict_SetItem(dict, "other"_py, Py_None));
    CHECK_FALSE(holds(checker, dict));
    check(PyDict_DelItem(dict, "other"_py));
    CHECK(holds(checker, dict));
    check(PyDict_SetItem(dict, "k"_py, make_int(3)));
    CHECK_FALSE(holds(checker, dict));
    check(PyDict_SetItem(dict, "k"_py, make_int(2)));
  }
}

TEST_CASE("a new object at a freed one's address is checked afresh") {
  Checker checker(dict_guards(), {});
  CHECK(holds(checker, evaluate("{'k': 2}")));
  CHECK_FALSE(holds(checker, evaluate("{'k': 5}")));
  CHECK_FALSE(holds(checker, evaluate("[2]")));
}

TEST_CASE("a dict that each check has to make is soon not remembered, though its address repeats") {
  auto guards = std::make_shared<GuardSet>();
  const SourceId argument = guards->add({.kind = Kind::Argument});
  (*guards)[argument].type = &PyFunction_Type;
  (*guards)[guards->add({.kind = Kind::InstanceDict, .base = argument})].type = &PyDict_Type;
  Checker checker(guards, {});
  const Ref function = evaluate("lambda: 0");
  for (int call = 0; call < 20; ++call) {
    CHECK(holds(checker, function));
    Py_CLEAR(reinterpret_cast<PyFunctionObject*>(function.get())->func_dict);
  }
  CHECK(checker.times_learned() <= 3);
}

TEST_CASE("guards are put in words, with every difference") {
  const auto guards = dict_guards();
  const std::vector<std::string> lines = conditions(*guards);
  CHECK(std::vector(lines.begin() + 1, lines.end()) ==
        std::vector<std::string>{"type(L['d']) is dict", "L['d']['k'] == 2", "L['d']['other'] is absent"});

  const Ref dict = evaluate("{'k': 3, 'other': None}");
  const std::vector<Difference> found = differences(*guards, std::array{dict.get()}, Modes());
  REQUIRE(found.size() == 2);
  CHECK(to_string(found[0]) == "L['d']['k'] was 2, is now 3");
  CHECK(to_string(found[1]) == "L['d']['other'] was absent, is now None");
}

TEST_CASE("arguments are matched to parameters as Python does") {
  const Ref code = evaluate("(lambda a, /, b, *, c, **rest: 0).__code__");
  const std::vector names = {Ref::create("a"_py), Ref::create("b"_py), Ref::create("c"_py)};
  const auto match = [&](int positional, std::vector<PyObject*> keywords) {
    return match_parameters(reinterpret_cast<PyCodeObject*>(code.get()), names, positional, keywords);
  };
  const ParameterMatch found = match(1, {"c"_py, "a"_py}).value_or(ParameterMatch());
  CHECK(found.named == std::vector{0, ParameterMatch::kNotGiven, 1});
  CHECK(found.extra_keywords == std::vector{2});
  CHECK_FALSE(match(3, {}).has_value());
  CHECK_FALSE(match(2, {"b"_py}).has_value());
}

}  // namespace torchtrace
