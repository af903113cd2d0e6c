#include <array>

#include "infer/inference.h"
#include "runtime/executor.h"
#include "torch/tensors.h"
// Last, for its CHECK.
#include "catch.h"

namespace torchtrace {
namespace {

Ref with_torch(const char* expression) { return evaluate(expression, "import operator, torch"); }

bool holds(const char* predicate, PyObject* first, PyObject* second = Py_None) {
  return call_python(with_torch(predicate), first, second).get() == Py_True;
}

Node times(const char* constant) {
  return {.target = with_torch("operator.mul"),
          .args = {Argument::of_node(0), Argument::of_constant(with_torch(constant))}};
}

}  // namespace

TEST_CASE("a tensor matches its own description and no other") {
  const std::array sources = {"torch.ones(2, 3)",
                              "torch.ones(3, 2).t()",
                              "torch.ones(2, 4)[:, :3]",
                              "torch.ones(2, 3, 1)",
                              "torch.ones(2, 3).double()",
                              "torch.ones(2, 3, device='meta')",
                              "torch.ones(2, 3, requires_grad=True)",
                              "torch.ones(2, 3, requires_grad=True) * 2",
                              "torch.inference_mode()(torch.ones)(2, 3)",
                              "torch.ones(2, 3, dtype=torch.cfloat)",
                              "torch.ones(2, 3, dtype=torch.cfloat).conj()"};
  for (const char* described : sources) {
    const TensorMeta meta = describe(with_torch(described)).value();
    for (const char* other : sources)
      CHECK(matches(with_torch(other), TensorPattern(meta)) == (other == described));
    CHECK(describe(copy_of(with_torch(described))) == meta);
  }
}

TEST_CASE("unusual tensors have no description") {
  CHECK_FALSE(describe(with_torch("torch.ones(2).to_sparse()")));
  CHECK_FALSE(describe(with_torch("torch._efficientzerotensor(2)")));
  CHECK_FALSE(describe(with_torch("1.5")));
  const Ref level = with_torch("torch.autograd.forward_ad.dual_level()");
  call_python(attribute(level, "__enter__"));
  CHECK_FALSE(describe(with_torch("torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2))[1:]")));
  call_python(attribute(level, "__exit__"), none(), none(), none());
}

TEST_CASE("a view stops matching when its base gains a history or a tangent") {
  for (const char* change :
       {"lambda view: view._base.requires_grad_()",
        "lambda view: view._base.add_(torch.ones(3, requires_grad=True))",
        "lambda view: view._base.add_(torch.autograd.forward_ad.make_dual(*torch.ones(2, 3)))"}) {
    const Ref level = with_torch("torch.autograd.forward_ad.dual_level()");
    call_python(attribute(level, "__enter__"));
    const Ref view = with_torch("torch.ones(3)[1:]");
    const TensorPattern pattern(describe(view).value_or(TensorMeta()));
    CHECK(matches(view, pattern));
    call_python(with_torch(change), view);
    CHECK_FALSE(matches(view, pattern));
    call_python(attribute(level, "__exit__"), none(), none(), none());
  }
}

TEST_CASE("a copy has memory of its own") {
  const Ref tensor = with_torch("torch.arange(6.0)[1::2].expand(2, 3)");
  const Ref copy = copy_of(tensor);
  call_python(with_torch("lambda t: t._base.data.zero_()"), tensor);
  CHECK(holds("lambda t, _: t[0].tolist() == [1, 3, 5]", copy));
}

TEST_CASE("modes are put back") {
  with_torch("0");
  const Modes before = current_modes();
  CHECK(to_string(before) == "grad on, default dtype float32");
  with_torch(
      "torch.autocast('cpu', torch.float16, cache_enabled=False).__enter__(), torch.set_grad_enabled(False)");
  CHECK(to_string(current_modes()) ==
        "grad off, autocast cpu float16, autocast cache off, default dtype float32");
  CHECK(is_autocasting(current_modes()));
  restore_modes(before);
  CHECK(current_modes() == before);
  CHECK_FALSE(is_autocasting(before));
}

TEST_CASE("a function mode intercepts operations") {
  const Ref mode = with_torch("torch.overrides.BaseTorchFunctionMode()");
  call_python(attribute(mode, "__enter__"));
  CHECK(current_modes().intercepted);
  call_python(attribute(mode, "__exit__"), none(), none(), none());
  CHECK_FALSE(current_modes().intercepted);
}

TEST_CASE("mode setters are known by identity") {
  CHECK(is_mode_setter(with_torch("torch.set_autocast_enabled")));
  CHECK_FALSE(is_mode_setter(with_torch("torch.set_num_threads")));
}

TEST_CASE("the random state can be restored more than once") {
  with_torch("0");
  const RandomState state;
  const Ref first = with_torch("torch.rand(3)");
  for (int i = 0; i < 2; ++i) {
    state.restore();
    CHECK(holds("torch.equal", first, with_torch("torch.rand(3)")));
  }
}

TEST_CASE("inferences are memoised by value") {
  const TensorMeta meta = describe(with_torch("torch.ones(2)")).value();
  const std::array operands = {Operand{.tensor = &meta}};
  const auto first = infer(times("float('1.5')"), operands);
  CHECK(infer(times("float('1.5')"), operands) == first);
  CHECK(infer(times("0.0"), operands) != infer(times("-0.0"), operands));
  clear_inferences();
  CHECK(infer(times("1.5"), operands) != first);
}

TEST_CASE("a graph runs its plan") {
  Graph graph;
  graph.add({.kind = Node::Kind::Input, .target = make_str("x")});
  const NodeId product = graph.add(times("3"));
  graph.add({.kind = Node::Kind::Output, .args = {Argument::of_node(product)}});
  const Ref example = with_torch("torch.zeros(2)");
  Executor executor(Script(graph, nullptr), std::array{example.get()}, "graph");
  CHECK(holds("lambda x, _: x.tolist() == [3, 3]",
              executor.run(std::array{with_torch("torch.ones(2)").get()})));
  CHECK(executor.account().python_operations == 0);
  CHECK(executor.account().kernels_run == 1);
  CHECK(executor.account().fallbacks.empty());
}

}  // namespace torchtrace
