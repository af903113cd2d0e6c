"""The backends built on AOTAutograd, ours and other people's, and life beside torch.compile."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch
from small_transformer import Transformer, train
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchtrace


def run_graph(gm, example_inputs):
    from functorch.compile import make_boxed_func

    return make_boxed_func(gm.forward)


def aot_compiler():
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=run_graph)


def calls_aot_inside(gm, example_inputs):
    return aot_compiler()(gm, example_inputs)


@pytest.fixture(params=["aot_eager", "object", "function", pytest.param("inductor", marks=pytest.mark.slow)])
def backend(request):
    return {"object": aot_compiler(), "function": calls_aot_inside}.get(request.param, request.param)


def graph_count(fn=None):
    return sum(stub.kind == "compiled" for stub in torchtrace.stubs(fn))


def modes():
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"), depth


def run_script(source, **environment):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_training_updates_gradients_and_buffers(backend):
    def observe(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
        wrapped = wrap(model)
        for _ in range(2):
            loss = wrapped(torch.randn(5, 4)).square().sum()
            loss.backward(retain_graph=True)
            loss.backward()
        return [parameter.grad for parameter in model.parameters()], model.state_dict()

    assert_close(observe(torchtrace.optimize(backend, nopython=True)), observe(lambda model: model))


@pytest.mark.parametrize("name", ["native", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_transformer_on_batches_of_changing_length(name):
    losses = train(torchtrace.optimize(name, nopython=True)(Transformer()))
    assert_close(losses, train(Transformer()), rtol=1e-4, atol=0)
    assert graph_count() <= 2


@pytest.mark.parametrize(
    "region",
    [torch.no_grad, lambda: torch.autocast("cpu", dtype=torch.bfloat16)],
    ids=["no_grad", "autocast"],
)
def test_break_inside_a_region(backend, region):
    read_modes = torchtrace.disable(modes)

    def f(x, w):
        before = x @ w
        with region():
            inside = x @ w.t()
            seen = read_modes()
            inside = inside @ w
        return seen, (before, inside, x.cos() @ w)

    x, w = torch.randn(3, 3), torch.randn(3, 3, requires_grad=True)
    initial, optimized = modes(), torchtrace.optimize(backend)(f)
    for _ in range(2):
        (seen, got), (expected, want) = optimized(x, w), f(x, w)
        assert (seen, modes()) == (expected, initial)
        assert_close(got, want)
        assert [each.requires_grad for each in got] == [each.requires_grad for each in want]
        assert_close(*(torch.autograd.grad(sum(each).sum(), w) for each in (got, want)))


@pytest.mark.parametrize("order", [1, -1], ids=["apart first", "shared first"])
def test_inputs_that_start_or_stop_sharing_memory(backend, order):
    def f(a, b):
        a.add_(1)
        return a * b

    def through_dlpack(x):
        return x[:4], torch.from_dlpack(x[2:6])

    pairs = [
        lambda x: (x[:4], x[4:].clone()),
        lambda x: (x[:4], x[4:]),
        lambda x: (x[:4], x[1:5]),
        through_dlpack,
        lambda x: (x[:4],) * 2,
    ]
    optimized = torchtrace.optimize(backend, nopython=True)(f)
    for pair in pairs[::order]:
        ours, eagers = torch.arange(8.0), torch.arange(8.0)
        assert_close((optimized(*pair(ours)), ours), (f(*pair(eagers)), eagers))


def test_views_of_inputs_at_any_offset(backend):
    def f(x):
        return x, x[1:].view(-1, 1), x * 2

    def g(x):
        return x.as_strided((2,), (1,), 5) + 1

    for function in (f, g):
        optimized = torchtrace.optimize(backend, nopython=True)(function)
        for start in (3, 0, 1):
            x = torch.arange(12.0)[start : start + 7]
            assert_close(optimized(x), function(x))
    same, view, _ = torchtrace.optimize(backend)(f)(x)
    assert same is x
    assert view.data_ptr() == x[1:].data_ptr()


def test_writing_to_an_input_with_a_history(backend):
    def gradient(f):
        leaf = torch.arange(3.0, requires_grad=True)
        x = leaf.sin()
        return torch.autograd.grad((f(x) + x).sum(), leaf)

    def f(x):
        return x.mul_(3).cos()

    assert_close(gradient(torchtrace.optimize(backend, nopython=True)(f)), gradient(f))


def test_numbers_are_not_compiled_in(backend):
    def f(x, rate, count):
        return (x * rate + count).sin() / rate

    optimized = torchtrace.optimize(backend, nopython=True)(f)
    x = torch.randn(5, requires_grad=True)
    for numbers in [(0.1, 2), (0.3, 3), (-1.7, -5), (1e-3, 0), (1.0, 1)]:
        got, want = optimized(x, *numbers), f(x, *numbers)
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(each.sum(), x) for each in (got, want)))
    assert graph_count() == 2


def test_number_that_has_to_be_a_constant():
    def f(x, slope):
        return nn.functional.leaky_relu(x, slope)

    optimized, x = torchtrace.optimize("aot_eager", nopython=True)(f), torch.randn(9, requires_grad=True)
    for slope in (0.1, 0.2, 0.3):
        assert_close(*(torch.autograd.grad(each(x, slope).sum(), x) for each in (optimized, f)))


def test_changing_sizes(backend):
    def f(x, w):
        return (x.reshape(x.size(0) * x.size(1), -1) @ w).sin() / x.size(1), x[:, 1:]

    optimized, w = torchtrace.optimize(backend, nopython=True)(f), torch.randn(4, 2, requires_grad=True)
    for batch, length in [(3, 3), (5, 6), (7, 7), (2, 9)]:
        x = torch.randn(batch, length, 4)
        got, want = optimized(x, w), f(x, w)
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(each[0].sum(), w) for each in (got, want)))
    assert graph_count() == 2


def test_sizes_that_depend_on_data(backend):
    def f(x):
        return x[x > 0].sin().sum(), x.nonzero()

    # Bare AOTAutograd raises on such a graph, which is then broken up.
    optimized = torchtrace.optimize(backend, nopython=backend is not calls_aot_inside)(f)
    for x in (torch.randn(8), torch.zeros(8), torch.ones(8)):
        got, want = optimized(x.requires_grad_()), f(x)
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(each[0], x) for each in (got, want)))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_aot_eager_draws_as_eager_does(requires_grad):
    def f(x):
        torch.rand(5)
        return nn.functional.dropout(x) + torch.randn_like(x)

    def observe(function):
        torch.manual_seed(0)
        result = function(torch.ones(8, requires_grad=requires_grad))
        if requires_grad:
            result.sum().backward()
        return result, torch.rand(())

    assert_close(observe(torchtrace.optimize("aot_eager", nopython=True)(f)), observe(f))


def test_leaves_made_in_the_graph():
    def f(x):
        leaf = torch.ones(3, requires_grad=True)
        return leaf, (leaf * x).sum()

    leaf, loss = torchtrace.optimize("aot_eager")(f)(torch.arange(3.0))
    loss.backward()
    assert_close(leaf.grad, torch.arange(3.0))


def test_checkpoint_that_recomputes_in_eager():
    def block(t):
        return torch.outer(t, t).sin().tanh()

    x = torch.randn(3, requires_grad=True)
    with torchtrace.optimize("aot_eager"):
        loss = checkpoint(block, x, use_reentrant=False).sum()
    assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(block(x).sum(), x))


def test_backward_graph_is_not_captured_again(backend):
    def step(x):
        x.sin().square().sum().backward()

    x = torch.randn(3, requires_grad=True)
    torchtrace.optimize(backend)(step)(x)
    assert_close(x.grad, (2 * x).sin())
    assert graph_count() == 1


def test_the_stubs_graph_is_left_as_traced():
    optimized = torchtrace.optimize("aot_eager", dynamic=True)(lambda x, gain: x * gain)
    x = torch.randn(3)
    optimized(x, 1.5)
    assert "item" not in torchtrace.stubs()[0].graph.code


@pytest.mark.parametrize("inner", [aot_compiler, lambda: torchtrace.lookup_backend("aot_eager")])
def test_backend_that_edits_the_graph_edits_it_once(inner):
    def doubling(gm, example_inputs):
        output = gm.graph.output_node()
        with gm.graph.inserting_before(output):
            output.args = ((gm.graph.call_function(torch.mul, (output.args[0][0], 2)),),)
        gm.recompile()
        return inner()(gm, example_inputs)

    optimized = torchtrace.optimize(doubling)(lambda x, gain: x * gain)
    for gain in (1.5, 2.5, 3.5):
        assert_close(optimized(torch.ones(2), gain), torch.full((2,), 2 * gain))


def test_backend_from_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "shapes_backend.py").write_text(
        "shapes = []\n"
        "def backend(gm, example_inputs):\n"
        "    shapes.extend(node.meta['example_value'].shape for node in list(gm.graph.nodes)[:-1])\n"
        "    return gm.forward\n"
    )
    info = tmp_path / "shapes_backend-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: shapes_backend\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[torch_dynamo_backends]\nshapes = shapes_backend:backend\n")
    monkeypatch.syspath_prepend(tmp_path)
    torchtrace.optimize("shapes")(lambda x: x.sum(0))(torch.ones(2, 3))
    assert sys.modules["shapes_backend"].shapes == [(2, 3), (3,)]


class TestBesideTorchCompile:
    @pytest.fixture
    def compile_with_dynamo(self):
        torch.compiler.reset()
        return lambda target: torch.compile(target, backend="aot_eager")

    @staticmethod
    def branching(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y - 1

    @staticmethod
    def check(got_from, want_from):
        for sign in (1, -1, 1):
            x = (sign * torch.rand(3)).requires_grad_()
            got, want = got_from(x), want_from(x)
            assert_close(got, want)
            assert_close(*(torch.autograd.grad(each.sum(), x) for each in (got, want)))

    @pytest.mark.parametrize("ours", ["native", "eager", "aot_eager"])
    def test_calling_compiled_code(self, compile_with_dynamo, ours):
        inner = compile_with_dynamo(self.branching)
        outer = torchtrace.optimize(ours)(lambda x: inner(x + 0.1).cos())
        self.check(outer, lambda x: self.branching(x + 0.1).cos())
        assert graph_count() == 2

    @pytest.mark.parametrize("ours", ["native", "eager", "aot_eager"])
    def test_called_from_compiled_code(self, compile_with_dynamo, ours):
        inner = torchtrace.optimize(ours)(self.branching)
        outer = compile_with_dynamo(lambda x: inner(x + 0.1).cos())
        self.check(outer, lambda x: self.branching(x + 0.1).cos())

    def test_one_directly_around_the_other(self, compile_with_dynamo):
        optimize = torchtrace.optimize("aot_eager")
        for target in (self.branching, nn.Linear(3, 3)):
            self.check(optimize(compile_with_dynamo(target)), target)
            self.check(compile_with_dynamo(optimize(target)), target)

    def test_torch_compile_as_a_backend(self, compile_with_dynamo):
        optimize = torchtrace.optimize(lambda gm, example_inputs: compile_with_dynamo(gm))
        self.check(optimize(self.branching), self.branching)


def test_dynamo_is_imported_on_first_use():
    run_script("""
        import sys, torch, torchtrace
        torchtrace.optimize("inductor")(torch.sin)
        torchtrace.optimize(lambda gm, example_inputs: gm)(lambda x: x.sin())(torch.ones(2))
        assert not {"torch._dynamo", "torch._inductor", "sympy"} & set(sys.modules)
    """)


def test_inductor():
    def f(x, gain):
        return x.mul_(gain).relu()

    optimized = torchtrace.optimize("inductor", nopython=True, dynamic=True)(f)
    for size, gain in [(5, 1.5), (7, -2.5)]:
        ours = torch.randn(size)
        eagers = ours.clone()
        assert_close((optimized(ours, gain), ours), (f(eagers, gain), eagers))
    assert graph_count() == 1


@pytest.mark.slow
def test_compile_fx_as_the_backend():
    from torch._inductor.compile_fx import compile_fx

    optimized = torchtrace.optimize(compile_fx, nopython=True)(lambda x, gain: x.sin() * gain)
    for size, gain in [(3, 1.5), (4, 2.5), (5, 3.5)]:
        x = torch.randn(size)
        assert_close(optimized(x, gain), x.sin() * gain)


@pytest.mark.slow
def test_inductor_caches_on_disk(tmp_path):
    source = """
        import torch, torchtrace
        optimized = torchtrace.optimize("inductor")(lambda x: x.sin() * x.size(0))
        for size in (3, 4, 5):
            x = torch.randn(size)
            torch.testing.assert_close(optimized(x), x.sin() * size)
        counts = torch._dynamo.utils.counters["inductor"]
        print(counts["fxgraph_cache_hit"] > 0, counts["fxgraph_cache_miss"] > 0)
    """
    elsewhere = tmp_path / "tmp"
    elsewhere.mkdir()
    folders = {"TORCHTRACE_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(elsewhere)}
    assert run_script(source, **folders).split() == ["False", "True"]
    assert run_script(source, **folders).split() == ["True", "False"]
    assert not [path for path in elsewhere.rglob("*") if path.is_file()]


def test_a_write_through_data_leaves_the_version_alone():
    weight = torch.ones(3)
    torchtrace.optimize("aot_eager")(lambda w: w.data.add_(1) * 2)(weight)
    assert (weight.tolist(), weight._version) == ([2, 2, 2], 0)


def test_a_changing_int_may_outgrow_int64():
    scale = torchtrace.optimize("aot_eager")(lambda x, n: x * n)
    x = torch.ones(2, dtype=torch.float64)
    for number in (2, 3, 2**63 + 2048, 5):
        assert_close(scale(x, number), x * number)


def test_a_write_through_overlapping_windows():
    def bump(x):
        y = x.clone()
        y.unfold(0, 2, 1)[1:].zero_()
        return y

    assert_close(torchtrace.optimize("aot_eager")(bump)(torch.ones(4)), bump(torch.ones(4)))
