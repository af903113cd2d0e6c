// What becomes of origins in FX. tests/python/test_fx.py has all that the text form can express.
#include "catch.h"
#include "fx/fx.h"
#include "graph/parser.h"

namespace torchtrace {
namespace {

// A call of sin in Linear.forward, called from a file that doesn't exist.
Graph graph_with_origin() {
  const Ref linear = imported("torch.nn", "Linear");
  const Ref code = imported("torch.nn", "Linear.forward.__code__");
  Graph graph = parse_graph("%1 = sin %0; return %1");
  const auto caller = std::make_shared<Origin>(Origin{.filename = make_str("<model>"),
                                                      .function = make_str("main"),
                                                      .line = 3,
                                                      .module_path = "L['self']",
                                                      .module_class = "Model"});
  graph[1].origin = std::make_shared<Origin>(
      Origin{.caller = caller,
             .filename = attribute(code, "co_filename"),
             .function = make_str("forward"),
             .line = static_cast<int>(PyLong_AsLong(attribute(code, "co_firstlineno"))),
             .module_path = "L['self'].layers.0",
             .module_class = "Linear",
             .module_type = steal_or_throw(PyWeakref_NewRef(linear, nullptr))});
  return graph;
}

Ref meta_of_sin(const char* key) {
  return call_python(evaluate("lambda gm, key: list(gm.graph.nodes)[1].meta[key]"),
                     to_fx(graph_with_origin()), make_str(key));
}

TEST_CASE("stack_trace is Python's traceback") {
  const Ref expected = evaluate(
      "''.join(format_list([('<model>', 3, 'main', None), (code.co_filename, code.co_firstlineno, 'forward', "
      "None)]))",
      "import torch; from traceback import format_list; code = torch.nn.Linear.forward.__code__");
  CHECK(str_of(meta_of_sin("stack_trace")) == str_of(expected));
}

TEST_CASE("nn_module_stack has each module's path and class, outermost first") {
  CHECK(repr_of(meta_of_sin("nn_module_stack")) ==
        R"({'L__self__': ("L['self']", 'Model'), )"
        R"('L__self___layers_0': ("L['self'].layers.0", <class 'torch.nn.modules.linear.Linear'>)})");
}

TEST_CASE("origins survive a round trip through a copy of the module") {
  const Graph graph = graph_with_origin();
  const Graph back = from_fx(call_python(imported("copy", "deepcopy"), to_fx(graph)));
  CHECK(back[1].origin == graph[1].origin);
}

}  // namespace
}  // namespace torchtrace
