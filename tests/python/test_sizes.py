"""Sizes that change, and sizes that depend on data."""

import subprocess
import sys

import pytest
import torch

import torchtrace


def graphs():
    return [stub.graph for stub in torchtrace.stubs() if stub.kind == "compiled"]


def halves(x):
    return x.view(x.shape[0] * 2, -1).sum(1) / x.shape[0]


def run(fn, sizes):
    for size in sizes:
        x = torch.randn(size, 4)
        torch.testing.assert_close(fn(x), halves(x))


@pytest.mark.parametrize(("dynamic", "count"), [(None, 2), (True, 1), (False, 4)])
def test_dynamic_decides_when_sizes_are_generalised(dynamic, count):
    run(torchtrace.optimize(dynamic=dynamic, nopython=True)(halves), (3, 5, 6, 9, 5))
    assert len(graphs()) == count


@pytest.mark.parametrize("spelling", ["torchtrace", "torch._dynamo"])
def test_a_marked_dimension_is_general_from_the_start(spelling):
    fn, x = torchtrace.optimize(nopython=True)(halves), torch.randn(3, 4)
    pytest.importorskip(spelling).mark_dynamic(x, 0)
    fn(x)
    run(fn, (5, 6))
    assert len(graphs()) == 1
    assert any("float32[?, 4]" in guard for guard in torchtrace.stubs()[0].guards)


def test_mark_dynamic_names_a_bad_dimension():
    with pytest.raises(IndexError, match="no dimension 2"):
        torchtrace.mark_dynamic(torch.ones(2, 3), 2)


def test_a_general_graph_takes_only_tensors_and_has_symbolic_examples():
    run(torchtrace.optimize("eager")(halves), (3, 5))
    nodes = list(graphs()[1].graph.nodes)
    (x,) = [node.meta["example_value"] for node in nodes if node.op == "placeholder"]
    assert isinstance(x.shape[0], torch.SymInt) and x.shape[1] == 4
    assert nodes[-2].meta["example_value"].shape[0].node.expr == 2 * x.shape[0].node.expr


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_trace_survives_a_new_batch_size():
    run(torchtrace.optimize(torch.jit.trace)(halves), (3, 5, 6, 9))


def test_a_backend_that_rejects_general_graphs_gets_static_ones():
    def static_only(gm, example_inputs):
        if "fake_mode" in gm.meta:
            raise NotImplementedError
        return gm.forward

    run(torchtrace.optimize(static_only)(halves), (3, 5, 6))
    assert len(graphs()) == 3
    with pytest.raises(torchtrace.BackendError):
        run(torchtrace.optimize(static_only, dynamic=True)(halves), (3,))


def test_what_a_backend_assumes_is_guarded():
    def assumes_small(gm, example_inputs):
        is_small = bool(next(iter(gm.graph.nodes)).meta["example_value"].shape[0] < 6)
        return lambda x: (torch.tensor(is_small),)

    fn = torchtrace.optimize(assumes_small, dynamic=True)(lambda x: x.sum())
    assert [fn(torch.ones(size)).item() for size in (3, 5, 6, 8, 2)] == [True, True, False, False, True]


def test_a_slice_of_a_growing_buffer_needs_two_graphs():
    fn = torchtrace.optimize(nopython=True)(lambda last: last * 2)
    for length in range(3, 9):
        buffer = torch.randn(2, length)
        torch.testing.assert_close(fn(buffer[:, -1:]), buffer[:, -1:] * 2)
    assert len(graphs()) == 2


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_data_dependent_sizes_stay_in_the_graph(backend):
    def fn(x):
        return (x[x > 0] * 2).sum() + x.nonzero().float().sum(), x.unique().cumsum(0)

    optimized = torchtrace.optimize(backend, nopython=True)(fn)
    for values in ([1.0, -1, 0], [1.0, 2, 3], [0.0, 0, 0], [2.0, 2, -2]):
        torch.testing.assert_close(optimized(torch.tensor(values)), fn(torch.tensor(values)))
    assert len(graphs()) == 1


@pytest.mark.parametrize(
    "ask", [len, lambda t: t.squeeze().dim(), lambda t: len(t.unbind()), lambda t: t.numel()]
)
def test_asking_for_such_a_size_breaks_and_is_right(ask):
    def fn(x):
        return ask(x[x > 0] + 1)

    optimized = torchtrace.optimize()(fn)
    inputs = [torch.tensor(values) for values in ([1.0, 2, 3], [1.0, 0, 0], [0.0, 0, 0], [1.0, 1, 0])]
    assert [optimized(x) for x in inputs] == [fn(x) for x in inputs]


def test_a_guard_on_a_size_names_its_line():
    def fn(x):
        y = x[:4] * 2
        return y + 1 if x.shape[0] % 3 == 0 else y

    optimized, first = torchtrace.optimize(dynamic=True)(fn), fn.__code__.co_firstlineno
    for size in (6, 7, 3):
        torch.testing.assert_close(optimized(torch.ones(size)), fn(torch.ones(size)))
    sliced = f"L['x'].size(0) >= 4 (for {__file__}:{first + 1})"
    branched = f"(L['x'].size(0) % 3) == 0 (for {__file__}:{first + 2})"
    assert {sliced, branched} <= set(torchtrace.stubs()[0].guards)
    assert sliced in str(torchtrace.report()) and branched in str(torchtrace.report())


def test_the_limit_warning_names_the_line_that_fixes_a_size(monkeypatch):
    monkeypatch.setattr(torchtrace.config, "recompile_limit", 3)
    fn = torchtrace.optimize(dynamic=True)(lambda x: torch.stack(x.unbind()))
    with pytest.warns(UserWarning, match=r"L\['x'\].size\(0\) == \d \(for .*test_sizes.py:\d+\)"):
        for size in range(2, 7):
            fn(torch.ones(size))


def test_one_plan_serves_every_size_from_the_first_call():
    def fn(x, y):
        return torch.cat([x, y[1:]]).view(-1, 2).softmax(0) * x.shape[0], (x[:, None] * y).sum(1)

    compiled = []

    def backend(gm, inputs):
        compiled.append(torchtrace.lookup_backend("native")(gm, inputs))
        return compiled[-1]

    optimized = torchtrace.optimize(backend, dynamic=True)(fn)
    for size in range(3, 80):
        x, y = torch.randn(size, 4), torch.randn(2 * size + 1, 4)
        torch.testing.assert_close(optimized(x, y), fn(x, y))
    (graph,) = compiled
    assert (graph.plans, graph.fallbacks) == (1, {})
    assert graph.kernels_run >= 77


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_changing_sizes_and_numbers_do_not_import_sympy(backend):
    script = f"import sys, torch, torchtrace; optimize = torchtrace.optimize({backend!r})\n"
    script += "layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)\n"
    script += "f = optimize(lambda x, k: (x[x > 0] * k, layer(x)[:, :k].view(len(x), -1)))\n"
    script += "[f(torch.ones(k, k + 3, 8), k) for k in range(2, 6)]; assert len(torchtrace.stubs()) == 2\n"
    script += "print('sympy' in sys.modules or 'torch._dynamo' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "False"
