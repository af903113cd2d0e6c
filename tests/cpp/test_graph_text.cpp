// The printer, the parser and the verifier of the IR.
#include "catch.h"
#include "graph/parser.h"
#include "graph/printer.h"
#include "graph/verifier.h"

namespace torchtrace {
namespace {

std::string reprinted(std::string_view text, PyObject* names = nullptr) {
  return to_string(parse_graph(text, names), {.names = names});
}

template <typename Error, typename Action>
std::string message_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

std::string parse_error(std::string_view text) {
  return message_of<ParseError>([&] { parse_graph(text); });
}
std::string flaw_of(const Graph& graph) {
  return message_of<InvalidGraph>([&] { verify(graph); });
}
std::string flaw_of(std::string_view text) { return flaw_of(parse_graph(text)); }

TEST_CASE("a graph prints as it was written") {
  for (const char* text : {
           "return",
           "%1 = sin %0; %2 = cos %0; return %2",
           "%1 = input arg1; return %0, %1",
           "%0 = input x 2; %1 = get_attr a.0.b; %2 = call_module a %0, key=%1; return_value {'k': [%2]}",
           "%1 = .sum %0, dim=(0,), keepdim=True; return %1",
           "%1 = operator.getitem %0, (..., None, slice(1, %0, -1), ()); return %1",
           "%1 = torch.ops.aten.add.Tensor %0, 1; %2 = torch.nn.functional.relu %1; return",
           "%1 = builtins.getattr %0, 'T'; %2 = torch._C.TensorBase.add %0, %1; return",
           "%0 = rand 2 : float32[2] strides (1,) cuda:1 requires_grad non_leaf inference conj neg; return",
           "%1 = .f %0 !mutates !random !sets_mode !can_fail; return",
           "return nan, -nan, -inf, -0.0, 1e-07, 1e+30, -7, 0x100000000000000000",
           "return builtins.complex(-0.0, nan)",
           R"(return 'a;b', "it's", '\n\\', b'\x00', builtins.range(0, 3, 1), builtins.float)",
           "return torch.int8, torch.channels_last, torch.device('cuda:1'), torch.Size([2, 3])",
           "return http.HTTPStatus.OK",
       }) {
    CHECK(reprinted(text) == text);
    CHECK(flaw_of(text) == "no error");
  }
}

TEST_CASE("absurd text is a parse error") {
  CHECK(parse_error("%9999999 = sin %0").starts_with("too many inputs"));
  CHECK(parse_error("return builtins.tuple(slice(1))").starts_with("a slice has three"));
  CHECK(parse_error("%1 = sin %0, ?=1").starts_with("expected a keyword"));
}

TEST_CASE("unnumbered nodes at the start are inputs") {
  const Graph graph = parse_graph("%2 = add %0, %1; return %2");
  CHECK(graph.size() == 4);
  CHECK(graph.operation_count() == 1);
  CHECK(graph[1].kind == Node::Kind::Input);
  CHECK(graph[2].target.get() == imported("torch", "add").get());
}

TEST_CASE("statements may be on lines of their own, and metadata may be brief") {
  const Graph graph = parse_graph("\n  %0 = input x : int64[2, 3]\n\n  return %0\n");
  CHECK(to_string(graph, {.separator = "\n"}) == "%0 = input x : int64[2, 3] strides (3, 1) cpu\nreturn %0");
}

TEST_CASE("objects without a path are named by the caller, and never by address") {
  const Ref names = evaluate("dict(f=lambda x: x, token=object(), Point=namedtuple('Point', 'x y'))",
                             "from collections import *");
  const char* text = "%1 = f token, Point(%0, 2); return %1";
  CHECK(reprinted(text, names) == text);
  CHECK(to_string(parse_graph("return token", names)) == "return <object>");
}

TEST_CASE("dtypes have PyTorch's names") {
  TensorMeta meta;
  for (meta.dtype = 0; !dtype_name(meta).starts_with("dtype"); ++meta.dtype) {
    CHECK(str_of(imported("torch", dtype_name(meta))) == "torch." + dtype_name(meta));
  }
  CHECK(meta.dtype > 40);
}

TEST_CASE("a parse error says what and where") {
  CHECK(parse_error("%1 = sin %0\n%3 = cos %1") == "expected %2 at line 2, column 3");
  CHECK(parse_error("%1 = sine %0") == "unknown name 'sine' at line 1, column 10");
  CHECK(parse_error("sin %0") == "expected '%' or 'return' at line 1, column 1");
  CHECK(parse_error("return (1, 2") == "expected ',' at line 1, column 13");
  CHECK(parse_error("return 'open") == "unterminated string at line 1, column 8");
  CHECK(parse_error("return 1 2") == "expected the end of the statement at line 1, column 10");
  CHECK(parse_error("%0 = input x : real[2]") == "expected a dtype at line 1, column 16");
  CHECK(parse_error("%0 = input x !pure") == "expected an effect at line 1, column 15");
  CHECK(parse_error("return builtins.range(%0)").starts_with("a constant can't be made of nodes"));
  CHECK(parse_error("return 1.2.3").starts_with("ValueError"));
  CHECK(parse_error("%99999999999 = input x").starts_with("node number out of range"));
  CHECK(parse_error("return " + std::string(100000, '[')).starts_with("nested too deeply"));
}

TEST_CASE("text that is cut short is parsed or refused") {
  const std::string text =
      "%1 = .f %0, {'a': [b'x']}, k=slice(1, 2, 3) : int8[2] strides (1,) cuda:0 !random";
  for (std::size_t length = 0; length < text.size(); ++length) {
    CHECK_NOTHROW(parse_error(text.substr(0, length)));
  }
}

TEST_CASE("the verifier names the node and its flaw") {
  CHECK(flaw_of("") == "the graph has no output");
  CHECK(flaw_of("%1 = sin %0") == "%1 is the last node, but not an output");
  CHECK(flaw_of("return; return") == "%0 is an output, but not the last node");
  CHECK(flaw_of("return_value 1, 2") == "%0 is an output, so it needs exactly one argument");
  CHECK(flaw_of("%1 = sin [%1]; return") == "%1 uses %1, which is not an earlier node");
  CHECK(flaw_of("%1 = sin out=%5; return") == "%1 uses %5, which is not an earlier node");
  CHECK(flaw_of("%1 = pi %0; return") == "%1 has a target that is not callable");
  CHECK(flaw_of("%0 = .sum; return") == "%0 calls a method of nothing");
  CHECK(flaw_of("%1 = input x %0; return") == "%1 is an input that uses a node");
  CHECK(flaw_of("%0 = get_attr a 1; return") == "%0 reads an attribute, but has arguments");
  CHECK(flaw_of("%1 = .sum %0, dim=0, dim=1; return") == "%1 repeats the keyword dim");
  CHECK(flaw_of("return slice(1)") == "%0 has a slice without three items");
  CHECK(flaw_of("%0 = input x : int8[2] strides (); return") == "%0 has not as many strides as sizes");
  CHECK(flaw_of("%0 = input x : int8[-2]; return") == "%0 has a negative size or stride");

  Graph graph = parse_graph("%0 = ones 2; return");
  graph[0].args.front().constant = {};
  CHECK(flaw_of(graph) == "%0 has a null constant");
}

}  // namespace
}  // namespace torchtrace
