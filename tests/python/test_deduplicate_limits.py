"""What deduplication leaves outside, and how it fares on other tracers' graphs and on whole models."""

import copy
import functools

import models
import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import torchtrace
from torchtrace import passes

INVOKE = torch.ops.higher_order.invoke_subgraph
BACKENDS = ["eager", "native", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


def calls_in(gm):
    return gm.graph.find_nodes(op="call_function", target=INVOKE)


def count_operations(gm):
    graphs = [module.graph for module in gm.modules() if isinstance(module, fx.GraphModule)]
    return sum(node.op.startswith("call_") for graph in graphs for node in graph.nodes)


def shares(gm):
    """The size of each body, and how often it is called."""
    paths = [call.args[0].target for call in calls_in(gm)]
    return [(count_operations(getattr(gm, path)), paths.count(path)) for path in sorted(set(paths))]


def observe(run, grad, size=4):
    torch.manual_seed(1)
    x, y = (torch.rand(size, size, requires_grad=grad) for _ in range(2))
    result = run(x, y)
    if grad:
        result.float().sum().backward()
    return result, x, y, x.grad, y.grad


def check(fn, backend, grad=True):
    optimized = torchtrace.optimize(backend, nopython=True, passes=[passes.deduplicate])(fn)
    torch.testing.assert_close(observe(optimized, grad), observe(fn, grad))
    return shares(torchtrace.stubs(optimized)[0].graph)


def wave(a):
    return (a * 2).sin().exp()


def writes_inside(x, y):
    def block(a):
        t = a * 2
        t.view(-1).add_(1)
        return t.sin()

    return block(x) * block(y)


def writes_to_its_input(x, y):
    def block(a):
        a.mul_(2)
        return wave(a)

    return block(x + y) * block(x - y)


def returns_a_view_of_its_input(x, y):
    def block(a):
        view = a.t()
        return view, wave(view)

    (a, b), (c, d) = block(x), block(y)
    return a * b - (c + d)


def returns_two_aliases(x, y):
    def block(a):
        t = wave(a)
        return t, t.t()

    (a, b), (c, d) = block(x), block(y)
    return a * b - (c + d)


def needs_different_outputs(x, y):
    def block(a):
        t = (a * 2).sin()
        return t, t.exp()

    (a, b), (_, d) = block(x), block(y)
    return a * b + d


def is_interleaved(x, y):
    a, b = x * 2, y * 2
    a, b = a.sin(), b.sin()
    early = a.sum()
    return a.exp() @ b.exp() + early


def is_coupled(x, y):
    a, b = wave(x), wave(y)
    return (a.tanh() - b) @ (b.tanh() - a)


def overwrites_an_input_later(x, y):
    t = x + y
    result = wave(t) * wave(x - y)
    t.zero_()
    return result + t


def overwrites_an_output_later(x, y):
    def block(a):
        return (a.sin() * 2).view(-1)

    a, b = block(x), block(y)
    a.add_(1)
    return a * b


def takes_no_gradient_from_an_output(x, y):
    def block(a):
        t = a.sin() * 0
        return t.sqrt(), t + a

    (root, a), (_, b) = block(x), block(y)
    return a * b + root.detach()


def passes_one_tensor_twice(x, y):
    def block(a, b):
        return (a.sin() - b).exp().cos()

    t, u, v = x * y, x + y, x - y
    before = t.sin()
    same = t.contiguous()
    return (before - same).exp().cos() * block(u, v)


def reads_in_another_order(x, y):
    a, b = x.sin() * 2, y.sin() * 2
    before = a + 3
    a.add_(1)
    b.add_(1)
    after = b + 3
    return (before - a) @ (after - b)


def starts_at_other_offsets(x, y):
    return wave(x[0].sin()) * wave(y[3].sin())[:1] + wave(x[1].sin())


def turns_grad_off(x, y):
    with torch.no_grad():
        frozen = wave(x) * wave(y)
    return frozen + wave(x) - wave(y)


def autocasts(x, y, dtype=torch.bfloat16):
    with torch.autocast("cpu", dtype=dtype):
        return (x.sin() @ x).exp() + (y.sin() @ y).exp()


def draws_twice_alike(x, y):
    def block(a):
        return wave(nn.functional.dropout(a))

    return block(x) - block(x) + y


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (writes_inside, [(4, 2)]),
        (writes_to_its_input, [(3, 2)]),
        (returns_a_view_of_its_input, [(3, 2)]),
        (returns_two_aliases, [(3, 2)]),
        (needs_different_outputs, [(3, 2)]),
        (is_interleaved, [(3, 2)]),
        (is_coupled, [(4, 2)]),
        (overwrites_an_input_later, [(2, 2)]),
        (overwrites_an_output_later, [(3, 2)]),
        (takes_no_gradient_from_an_output, [(3, 2)]),
        (passes_one_tensor_twice, [(2, 2)]),
        (reads_in_another_order, [(2, 2)]),
        (starts_at_other_offsets, [(4, 3)]),
        (turns_grad_off, [(3, 2), (3, 2)]),
        (autocasts, [(3, 2)]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_pure_part_is_shared(fn, expected, backend):
    assert check(fn, backend) == expected


@pytest.mark.parametrize("backend", BACKENDS[:3])  # Inductor has random numbers of its own.
def test_draws_stay_outside(backend):
    assert check(draws_twice_alike, backend) == [(3, 2)]


@pytest.mark.parametrize("backend", BACKENDS[:3])
@pytest.mark.parametrize(("grad", "expected"), [(False, [(3, 2)]), (True, [])])
def test_autocast_to_another_dtype_than_outside(backend, grad, expected):
    assert check(lambda x, y: autocasts(x, y, torch.float16), backend, grad) == expected
    with torch.autocast("cpu", dtype=torch.float16):
        assert check(lambda x, y: autocasts(x, y, torch.float16), backend, grad) == [(3, 2)]


@pytest.mark.parametrize(("first", "second"), [(1, 1.0), (1, True), (0.0, -0.0), (2**70, 2**70 + 1)])
def test_constants_match_by_type_and_value(first, second):
    gm = fx.symbolic_trace(lambda x, y: ((x.sin() * first).cos(), (y.sin() * second).cos()))
    assert shares(passes.deduplicate(gm)) == []


def test_a_constant_that_has_no_spelling_goes_into_the_body():
    assert check(lambda x, y: (-2.0) ** x.round().exp2() + (-2.0) ** y.round().exp2(), "eager", False) == [
        (3, 2)
    ]


def test_native_calls_no_python(capfd):
    torchtrace.set_logs("timing")
    try:
        check(lambda x, y: wave(x) + wave(y), "native")
    finally:
        torchtrace.set_logs("")
    assert "native: 0 of 7 operations call back into Python" in capfd.readouterr().err


def test_forward_and_backward_graphs_keep_the_sharing():
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    graphs = []

    def keep(gm, example_inputs):
        graphs.append(gm)
        return make_boxed_func(gm.forward)

    def backend(gm, example_inputs):
        return aot_autograd(fw_compiler=keep)(passes.deduplicate(gm), example_inputs)

    def fn(x, y):
        return wave(x) @ wave(y)

    torch.testing.assert_close(observe(torch.compile(fn, backend=backend), True), observe(fn, True))
    assert [[count for _, count in shares(gm)] for gm in graphs] == [[2], [2]]


def folds(x, y):
    def block(a):
        return (a.view(-1, x.shape[0]).sin() * x.shape[1]).sum(0)

    return block(torch.cat([x, y]).view(-1) * 2) * block(torch.cat([y, x]).flatten() - 1)


def test_symbolic_sizes_from_dynamo():
    graphs = []

    def shared(gm, example_inputs):
        graphs.append(passes.deduplicate(gm))
        return torch._dynamo.lookup_backend("aot_eager")(gm, example_inputs)

    torch._dynamo.reset()
    compiled = torch.compile(folds, backend=shared, dynamic=True)
    for size in (4, 6):
        torch.testing.assert_close(observe(compiled, True, size), observe(folds, True, size))
    assert len(graphs) == 1 and (4, 2) in shares(graphs[0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_dynamic_graphs(backend):
    optimized = torchtrace.optimize(backend, dynamic=True, passes=[passes.deduplicate])(folds)
    for size in (4, 6):
        observed = observe(optimized, True, size), observe(folds, True, size)
        torch.testing.assert_close(*observed, rtol=1e-5, atol=1e-5)  # Inductor sums in another order
    assert all((4, 2) in shares(stub.graph) for stub in torchtrace.stubs(optimized))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_size_that_varies_does_not_match_one_that_is_fixed(backend):
    def fn(x, y):
        return wave(x).mean(0).sum() + wave(y).mean(0).sum()

    optimized = torchtrace.optimize(backend, passes=[passes.deduplicate])(fn)
    for rows in (3, 4, 5):
        x, y = torch.rand(rows, 2), torch.rand(4, 2)
        torch.testing.assert_close(optimized(x, y), fn(x, y))
    assert [shares(stub.graph) for stub in torchtrace.stubs(optimized)] == [[], []]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("numbers", [(2, 3, 4), (0.5, 1.5, 2.5)])
def test_numbers_that_vary(backend, numbers):
    def fn(x, y, gain):
        return wave(x.sin() * gain) @ wave(y.sin() * gain)

    optimized = torchtrace.optimize(backend, passes=[passes.deduplicate])(fn)
    for gain in numbers:
        observed = [observe(functools.partial(run, gain=gain), True) for run in (optimized, fn)]
        torch.testing.assert_close(*observed, rtol=1e-4, atol=1e-4)
    assert all(shares(stub.graph) for stub in torchtrace.stubs(optimized))


@pytest.mark.parametrize("backend", BACKENDS[:3])
def test_sizes_that_depend_on_data_stay_outside(backend):
    assert check(lambda x, y: wave(x[x > 0.3]).sum() + wave(y[y > 0.3]).sum(), backend) == []


def test_a_graph_that_aot_eager_leaves_uncompiled_still_trains():
    def fn(x, y):
        return wave(x) * wave(y) + torch.ones(4, requires_grad=True)

    assert check(fn, "aot_eager") == [(3, 2)]


def test_a_call_that_aot_eager_leaves_uncompiled_still_trains():
    def fn(x, y, counter, seen):
        counter.add_(1)
        return wave(x) * wave(y) + seen

    def with_overlap(run):
        counter = torch.zeros(4)
        return lambda x, y: run(x, y, counter, counter.view(4))

    optimized = torchtrace.optimize("aot_eager", passes=[passes.deduplicate])(fn)
    torch.testing.assert_close(observe(with_overlap(optimized), True), observe(with_overlap(fn), True))


def test_sizes_that_are_only_equal_by_chance_do_not_match():
    def fn(x, y):
        return wave(x), wave(y)

    for y_size, expected in [(4, [(3, 2)]), (5, [])]:
        gm = make_fx(fn, tracing_mode="symbolic")(torch.rand(4), torch.rand(y_size))
        assert shares(passes.deduplicate(gm)) == expected


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(4, 4) for _ in range(3))

    def forward(self, x):
        for weight in self.weights:
            x = x + (x @ weight).tanh()
        return x


TRACERS = {
    "symbolic_trace": lambda model, x: fx.symbolic_trace(model),
    "make_fx": lambda model, x: make_fx(model)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_other_tracers_graphs(tracer):
    model, x = Stack().requires_grad_(False), torch.randn(2, 4)
    gm = TRACERS[tracer](model, x)
    assert passes.deduplicate(gm) is gm
    gm.graph.lint()
    found = shares(gm)
    assert len(found) == 1 and found[0][1] >= 2
    assert shares(passes.deduplicate(gm)) == found
    for run in (gm, copy.deepcopy(gm), torchtrace.lookup_backend("eager")(gm, [x])):
        torch.testing.assert_close(run(x), model(x))


def test_operands_of_unknown_shape_get_an_identifier_each():
    gm = passes.deduplicate(fx.symbolic_trace(lambda x, y: wave(x).sum() + wave(y).sum()))
    assert shares(gm) == [(4, 2)]
    assert len({call.args[1] for call in calls_in(gm)}) == 2


def test_what_may_be_a_float_is_not_passed():
    def fn(x, y, gain):
        return wave(x.sin() * gain) + wave(y.sin() * gain)

    gm = passes.deduplicate(fx.symbolic_trace(fn))
    x, y = torch.rand(2, 4)
    assert shares(gm) == [(3, 2)]
    torch.testing.assert_close(gm(x, y, 0.5), fn(x, y, 0.5))


def test_a_name_in_use_is_skipped():
    gm = fx.symbolic_trace(lambda x, y: wave(x) + wave(y))
    gm.subgraph_0 = mine = nn.Identity()
    assert [call.args[0].target for call in calls_in(passes.deduplicate(gm))] == ["subgraph_1"] * 2
    assert gm.subgraph_0 is mine


def test_two_long_copies():
    def long(a):
        for step in range(5000):
            a = a.sin() + step
        return a

    gm = passes.deduplicate(fx.symbolic_trace(lambda x, y: long(x) * long(y)))
    assert shares(gm) == [(10_000, 2)]


def test_the_log_says_what_and_why(capfd):
    torchtrace.set_logs("dedup")
    try:
        check(writes_to_its_input, "eager")
    finally:
        torchtrace.set_logs("")
    assert capfd.readouterr().err.splitlines() == [
        "[dedup] subgraph_0 = 3 operations, from mul to exp, called 2 times",
        "[dedup] mul_ (and 1 like it) is not shared: it writes to an input of the region",
    ]


def check_model(workload, backend):
    model, args, kwargs = workload
    counts = []

    def count(gm):
        counts.append(count_operations(gm))

    def observe_model(run):
        model.zero_grad()
        # All of them, since AOTAutograd gives zeros for None where a parameter feeds only unused outputs.
        results = [value for value in run(*args, **kwargs).values() if isinstance(value, torch.Tensor)]
        sum(result.square().mean() for result in results).backward()
        return results, [parameter.grad for parameter in model.parameters()]

    optimized = torchtrace.optimize(backend, passes=[count, passes.deduplicate, count])(model)
    torch.testing.assert_close(observe_model(optimized), observe_model(model), rtol=1e-4, atol=1e-5)
    return sum(counts[::2]) / sum(counts[1::2])


@pytest.mark.transformers
@pytest.mark.parametrize("backend", ["native", pytest.param("aot_eager", marks=pytest.mark.slow)])
class TestModels:
    @pytest.mark.parametrize("name", ["llama", "bert"])
    def test_they_shrink_four_times(self, name, backend):
        assert check_model(models.MODELS[name](), backend) >= 4

    def test_layers_that_differ_in_a_float(self, backend):
        settings = {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2, **models.SMALL}
        gpt2 = models.text_model("gpt2", models.CAUSAL, scale_attn_by_inverse_layer_idx=True, **settings)
        assert check_model(gpt2, backend) > 2
