// Any text is a graph or a ParseError, and a valid graph prints as text that parses to the same graph.
#include "fuzzer.h"
#include "graph/parser.h"
#include "graph/printer.h"
#include "graph/verifier.h"

namespace torchtrace {
namespace {

// The parser calls what the text names, so torch is a dummy, and all but a few harmless names are hidden from
// it.
constexpr const char* kSetUp = R"(
import ast, builtins, collections, enum, operator, sys, types, warnings

warnings.simplefilter("ignore")
torch = sys.modules["torch"] = types.ModuleType("torch")
sys.modules["torch._ops"] = torch
for name in "device dtype layout memory_format qscheme Size OpOverload OpOverloadPacket".split():
    setattr(torch, name, type(name, (), {"__new__": None}))
torch.sin = lambda *args: None
torch.sin.__module__, torch.sin.__name__, torch.sin.__qualname__ = "torch", "sin", "sin"
Pair = collections.namedtuple("Pair", "first second")
names = {name.partition(".")[0]: None for name in [*sys.modules, *vars(builtins)]}
for name in ("None", "True", "False", "slice", "torch"):
    del names[name]
names.update(Pair=Pair, complex=complex, add=operator.add)
sys.meta_path.clear()
)";

}  // namespace

void fuzz(std::string_view input) {
  static PyObject* const names = PyDict_GetItemString(start_python(kSetUp), "names");
  if (input.find("__") != std::string_view::npos) return;  // such attributes lead to all the others
  Graph graph;
  try {
    graph = parse_graph(input, names);
    verify(graph);
  } catch (const ParseError&) {
    return;
  } catch (const InvalidGraph&) {
    return;
  }
  const std::string text = to_string(graph, {.names = names});
  // These are how it shows a constant that has no spelling, or one whose module is hidden here.
  for (const char* mark : {"<", "__", "builtins.", "collections.", "operator."}) {
    if (text.find(mark) != std::string::npos) return;
  }
  require(to_string(parse_graph(text, names), {.names = names}) == text, "this prints as it reads", text);
}

}  // namespace torchtrace
