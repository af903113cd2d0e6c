// Ordering, effects and deduplication, on graphs in text form.
#include <string>

#include "catch.h"
#include "fx/fx.h"
#include "graph/parser.h"
#include "graph/printer.h"
#include "passes/deduplicate.h"
#include "passes/effect_order.h"
#include "passes/inline_subgraphs.h"
#include "passes/survey.h"

namespace torchtrace {
namespace {

using Ids = std::vector<NodeId>;

// %0 and %1 are tensors alike, and the metadata of the rest is inferred.
Graph with_inputs(const std::string& text, const std::string& second = "float32[4, 4]") {
  return parse_graph("%0 = input x : float32[4, 4]; %1 = input y : " + second + "; " + text);
}

std::string listed(const Ids& ids) {
  std::string text;
  for (const NodeId id : ids) text += (text.empty() ? "%" : " %") + std::to_string(id);
  return text;
}

Sharing sharing_of(const Graph& graph) {
  Witness witness;
  return deduplicate(graph, survey(graph, witness));
}

// Each copy as "(inputs) nodes -> outputs". Commas part the copies, and semicolons the regions.
std::string shared(const Graph& graph) {
  std::string text;
  for (const auto& [region, interface] : sharing_of(graph).regions) {
    for (int copy = 0; copy < region.count(); ++copy) {
      Ids outputs;
      for (const int slot : interface.outputs) outputs.push_back(region.copies[copy][slot]);
      if (!text.empty()) text += copy == 0 ? "; " : ", ";
      text += "(" + listed(interface.inputs[copy]) + ") " + listed(region.copies[copy]) + " -> " +
              listed(outputs);
    }
  }
  return text;
}
std::string shared(const std::string& text) { return shared(with_inputs(text)); }

Dependencies effects_of(const std::string& text) {
  const Graph graph = with_inputs(text);
  Witness witness;
  const Behaviors behaviors = survey(graph, witness);
  return effect_order(graph, behaviors, Memory(graph, behaviors));
}

TEST_CASE("a cycle is listed in the order of its dependencies") {
  CHECK(find_cycle({{}, {0}, {0, 1}}).empty());
  CHECK(find_cycle({{}, {1}}) == Ids{1});
  CHECK(find_cycle({{1}, {3}, {1}, {2}}) == Ids{1, 2, 3});
}

TEST_CASE("sorting moves the fewer nodes") {
  CHECK(stable_topological_sort({{}, {0}, {1}})->empty());
  CHECK(*stable_topological_sort({{3}, {3}, {}, {}}) == std::vector<Move>{{3, -1}});
  CHECK(*stable_topological_sort({{2, 3}, {}, {}, {}}) == std::vector<Move>{{0, 3}});
  CHECK(!stable_topological_sort({{1}, {0}}));
}

TEST_CASE("depth is no limit") {
  constexpr int kDepth = 200'000;
  Dependencies backwards(kDepth);
  for (NodeId id = 0; id + 1 < kDepth; ++id) backwards[id] = {id + 1};
  CHECK(stable_topological_sort(backwards)->size() == kDepth - 1);
  backwards.back() = {0};
  CHECK(find_cycle(backwards).size() == kDepth);
}

TEST_CASE("a write through a view is ordered with the readers of its base") {
  const Dependencies order = effects_of(
      "%2 = exp %0; %3 = sin %2; %4 = .view %2, -1; %5 = .add_ %4, 1; %6 = cos %2; %7 = cos %1; return %3, "
      "%6, %7");
  CHECK(order[5] == Ids{3, 4});
  CHECK(order[6] == Ids{5});
  CHECK(order[7].empty());
}

TEST_CASE("an operation that can fail is ordered with writes to inputs") {
  const Dependencies order = effects_of("%2 = exp %0; %3 = linalg.cholesky %2; %4 = .add_ %1, 1; return %3");
  CHECK(order[4] == Ids{2, 3});
}

TEST_CASE("copies are found whatever their order") {
  CHECK(shared("%2 = sin %0; %3 = cos %2; %4 = sin %1; %5 = cos %4; return %3, %5") ==
        "(%0) %2 %3 -> %3, (%1) %4 %5 -> %5");
  CHECK(shared("%2 = sin %0; %3 = sin %1; %4 = cos %3; %5 = cos %2; return %4, %5") ==
        "(%1) %3 %4 -> %4, (%0) %2 %5 -> %5");
}

TEST_CASE("one operation is no region") { CHECK(shared("%2 = sin %0; %3 = sin %1; return %2, %3").empty()); }

TEST_CASE("copies may feed each other") {
  CHECK(shared("%2 = sin %0; %3 = sin %2; %4 = sin %3; %5 = sin %4; return %5") ==
        "(%0) %2 %3 -> %3, (%3) %4 %5 -> %5");
}

TEST_CASE("near-copies are not shared") {
  const auto with = [](const std::string& first, const std::string& second) {
    return shared("%2 = sin %0; %3 = " + first + "; %4 = sin %1; %5 = " + second + "; return %3, %5");
  };
  CHECK(!with("mul %2, 2.0", "mul %4, 2.0").empty());
  CHECK(with("mul %2, 2.0", "mul %4, 0.5").empty());
  CHECK(with("mul %2, 0.0", "mul %4, -0.0").empty());
  CHECK(with("mul %2, 1", "mul %4, True").empty());
  CHECK(with("div %2, 2, rounding_mode='floor'", "div %4, 2, rounding_mode='trunc'").empty());
  CHECK(with("sub %2, %0", "sub %1, %4").empty());
  CHECK(with("sub %2, %0", "sub %4, %0").empty());

  const std::string twice = "%2 = sin %0; %3 = cos %2; %4 = sin %1; %5 = cos %4; return %3, %5";
  for (const char* other :
       {"float64[4, 4]", "float32[4, 5]", "float32[4, 4] strides (1, 4)", "float32[4, 4] requires_grad"}) {
    CHECK(shared(with_inputs(twice, other)).empty());
  }
}

TEST_CASE("copies must run in the same mode") {
  const std::string off = "%2 = sin %0; %3 = cos %2; %4 = _C._set_grad_enabled False; ";
  CHECK(shared(off + "%5 = sin %1; %6 = cos %5; return %3, %6").empty());
  CHECK(!shared(off + "%5 = _C._set_grad_enabled True; %6 = sin %1; %7 = cos %6; return %3, %7").empty());
  CHECK(evaluate("torch.is_grad_enabled()", "import torch").get() == Py_True);
}

TEST_CASE("the region that saves the most comes first") {
  const std::string two = "%2 = sin %0; %3 = cos %2; %4 = exp %3; %5 = sin %1; %6 = cos %5; %7 = exp %6; ";
  CHECK(shared(two + "%8 = sin %7; %9 = cos %8; return %4, %9") ==
        "(%0) %2 %3 -> %3, (%1) %5 %6 -> %6, (%7) %8 %9 -> %9");
  CHECK(shared(two + "%8 = abs %4; %9 = abs %7; %10 = neg %8; %11 = neg %9; %12 = sin %11; %13 = cos %12; "
                     "%14 = tan %10; "
                     "%15 = tan %11; return %13, %14, %15") ==
        "(%0) %2 %3 %4 %8 %10 %14 -> %10 %14, (%1) %5 %6 %7 %9 %11 %15 -> %11 %15");
}

TEST_CASE("outputs are those that any copy needs") {
  CHECK(shared("%2 = sin %0; %3 = cos %2; %4 = sin %1; %5 = cos %4; return %3, %4, %5") ==
        "(%0) %2 %3 -> %2 %3, (%1) %4 %5 -> %4 %5");
}

TEST_CASE("a write is shared only if it is to the region's own memory") {
  CHECK(shared("%2 = sin %0; %3 = .neg_ %2; %4 = sin %1; %5 = .neg_ %4; return %3, %5") ==
        "(%0) %2 %3 -> %3, (%1) %4 %5 -> %5");
  const Graph graph = with_inputs(
      "%2 = exp %0; %3 = tan %1; %4 = .neg_ %2; %5 = sin %4; %6 = cos %5; %7 = .neg_ %3; %8 = sin %7; %9 = "
      "cos %8; return %6, %9");
  CHECK(shared(graph) == "(%4) %5 %6 -> %6, (%7) %8 %9 -> %9");
  CHECK(sharing_of(graph).obstacles[4] == obstacle::kWritesInput);
}

TEST_CASE("a tuple does not cross the boundary") {
  CHECK(shared("%2 = sin %0; %3 = cos %2; %4 = .chunk %3, 2; %5 = operator.getitem %4, 0; "
               "%6 = sin %1; %7 = cos %6; %8 = .chunk %7, 2; %9 = operator.getitem %8, 1; return %5, %9") ==
        "(%0) %2 %3 -> %3, (%1) %6 %7 -> %7");
}

TEST_CASE("no sharing makes a cycle") {
  SECTION("through a node outside") {
    CHECK(shared("%2 = sin %0; %3 = exp %2; %4 = add %2, %3; %5 = sin %1; %6 = tan %5; %7 = add %5, %6; "
                 "return %4, %7")
              .empty());
  }
  SECTION("between two copies") {
    CHECK(shared("%2 = sin %0; %3 = sin %1; %4 = cos %2; %5 = cos %3; %6 = sub %4, %3; %7 = sub %5, %2; "
                 "return %6, %7")
              .find("%2 %4 %6") == std::string::npos);
  }
  SECTION("through an effect") {
    CHECK(shared("%2 = sin %0; %3 = sin %1; %4 = .neg_ %0; %5 = add %2, %0; %6 = add %3, %1; return %5, %6")
              .empty());
  }
}

TEST_CASE("a node that uses a copy too early moves behind it") {
  const Sharing sharing = sharing_of(
      with_inputs("%2 = sin %0; %3 = cos %2; %4 = sin %1; %5 = tan %4; %6 = cos %4; return %3, %5, %6"));
  CHECK(sharing.regions.size() == 1);
  const bool swaps_them =
      sharing.moves == std::vector<Move>{{5, 6}} || sharing.moves == std::vector<Move>{{6, 4}};
  CHECK(swaps_them);
}

TEST_CASE("inlining puts the body in the place of each call") {
  const Ref owner = evaluate("types.SimpleNamespace()", "import types");
  check(PyObject_SetAttrString(owner, "body", to_fx(parse_graph("%1 = sin %0; %2 = cos %1; return %1, %2"))));
  const Graph graph = parse_graph(
      "%1 = get_attr body; %2 = ops.higher_order.invoke_subgraph %1, 'body', %0; %3 = operator.getitem %2, "
      "1; return %3");
  CHECK(to_string(inline_subgraphs(graph, owner)) ==
        "%1 = get_attr body; %2 = sin %0; %3 = cos %2; return %3");
}

}  // namespace
}  // namespace torchtrace
