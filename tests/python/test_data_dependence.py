"""What backends, exports and reports make of graphs that read their data."""

import contextvars
import pickle
import statistics
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import torchtrace


def graphs():
    return [stub for stub in torchtrace.stubs() if stub.kind == "compiled"]


OPTIMIZER = torch.optim.SGD([torch.ones(2, requires_grad=True)])


def natively(function):
    """The optimized function, and a list that gets its compiled graphs."""
    compiled = []

    def backend(gm, example_inputs):
        compiled.append(torchtrace.lookup_backend("native")(gm, example_inputs))
        return compiled[-1]

    return torchtrace.optimize(backend, nopython=True)(function), compiled


def scaled(x):
    assert x.isfinite().all(), "not finite"
    return x.sin() / (x.abs().max().item() + 1)


def test_what_follows_a_mask_is_fused_with_few_plans():
    def f(x, mask):
        rows = (x * 2 + 1)[mask]
        return (rows.sin() * rows + 1).relu().view(len(rows), 2, 8).sum(-1)

    optimized, compiled = natively(f)
    for count in [*range(40), 0, 1]:
        x, mask = torch.randn(40, 16), torch.randperm(40) < count
        assert_close(optimized(x, mask), f(x, mask))
    (graph,) = compiled
    assert graph.kernels_run >= 2 * 40 and graph.fallbacks == {} and graph.plans <= 7


def test_sizes_that_each_need_a_plan_end_the_planning():
    def f(x, count):
        return torch.fft.rfft(x[: count.item()]).abs() + 1

    optimized, compiled = natively(f)
    for count in range(2, 80):
        x = torch.randn(80)
        assert_close(optimized(x, torch.tensor(count)), f(x, torch.tensor(count)))
    (graph,) = compiled
    assert graph.plans < 25 and "depend on data" in next(iter(graph.fallbacks))


def test_a_wrong_guess_is_made_once():
    def f(x, mask):
        rows = x[mask][:1]
        return rows + 1 if rows.shape[0] == 1 else rows - 1

    optimized, x = torchtrace.optimize()(f), torch.randn(4)
    assert_close(optimized(x, x < 9), f(x, x < 9))
    assert len(graphs()) == 1 and not any(stub.children for stub in graphs())
    for mask in (x > 9, x > 9, x < 9):
        assert_close(optimized(x, mask), f(x, mask))
    assert graphs()[0].calls == 2 and graphs()[1].calls == 2


def jit_trace(gm, example_inputs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.trace(gm, example_inputs)


def opaque(gm, example_inputs):
    def run(*inputs):
        try:
            return gm.forward(*inputs)
        except RuntimeError as error:
            message = str(error)
        raise RuntimeError(message)

    return run


@pytest.mark.parametrize("backend", [jit_trace, opaque, "aot_eager"])
def test_other_backends_keep_no_number_and_lose_no_check(backend):
    optimized = torchtrace.optimize(backend)(scaled)
    for x in (torch.randn(3), torch.randn(3) * 9):
        assert_close(optimized(x), scaled(x))
    with pytest.raises(AssertionError, match="not finite"):
        optimized(torch.full((3,), torch.inf))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_other_backends_lose_no_assignment_to_data_and_no_mode(backend):
    def f(x):
        x.data = x.data + 1
        torch.backends.cuda.enable_flash_sdp(False)
        return x * 2

    optimized, x = torchtrace.optimize(backend)(f), torch.zeros(2)
    for step in (1, 2):
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            assert optimized(x).tolist() == [2 * step] * 2 and x.tolist() == [step] * 2
            assert not torch.backends.cuda.flash_sdp_enabled()


def test_a_backend_that_cannot_say_where_it_stops_gets_no_check_beside_a_write():
    def f(x, total):
        total += 1
        assert x.gt(0).all(), "not positive"
        return x * total

    optimized, total = torchtrace.optimize(opaque)(f), torch.zeros(())
    optimized(torch.ones(2), total)
    with pytest.raises(AssertionError, match="not positive"):
        optimized(-torch.ones(2), total)
    assert total == 2


def test_a_backend_that_runs_the_graph_leaves_a_generator_alone():
    def f(x, generator):
        return x + torch.rand(2, generator=generator)

    def rehearsing(gm, example_inputs):
        gm(*example_inputs)
        return gm.forward

    optimized = torchtrace.optimize(rehearsing, verify=True, nopython=True)(f)
    ours, theirs = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    for _ in range(2):
        assert_close(optimized(torch.ones(2), ours), f(torch.ones(2), theirs))


def test_an_export_reads_and_checks_on_each_call():
    exported = pickle.loads(pickle.dumps(torchtrace.export(scaled, torch.randn(3)).graph_module))
    x = torch.randn(3) * 9
    assert_close(exported(x), scaled(x))
    with pytest.raises(RuntimeError, match=r"the check at .*test_data_dependence.py:\d+ failed"):
        exported(torch.full((3,), torch.inf))
    with pytest.raises(torchtrace.GraphBreakError, match="branch on a tensor"):
        torchtrace.dispatch_trace(scaled, (x,))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_backends_get_pytorchs_own_higher_order_operators(backend):
    layer = nn.Linear(3, 3).requires_grad_(False)

    def f(x):
        y = torch.cond(x.sum() > 0, layer, torch.cos, (x,))
        _, y = while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * x), (torch.tensor(0), y))
        return scan(lambda total, each: (total + each, total * each), y[0], y)

    optimized = torchtrace.optimize(backend, nopython=True)(f)
    for x in (torch.rand(2, 3), -torch.rand(2, 3)):
        assert_close(optimized(x), f(x))
    operators = torch.ops.higher_order
    assert {operators.cond, operators.while_loop, operators.scan} <= {
        n.target for n in graphs()[0].graph.graph.nodes
    }


def in_loop(x):
    return any(each.numpy() for each in x)


def test_a_step_that_pytorch_keeps_out_is_named():
    with pytest.raises(torchtrace.GraphBreakError, match=r"keeps this call out of graphs: torch\.optim"):
        torchtrace.optimize("aot_eager", nopython=True)(lambda: OPTIMIZER.step())()


@pytest.mark.parametrize(
    ("function", "reason", "hint"),
    [
        (lambda x: np.sort(x.shape), "call with unknown effects: numpy.sort()", "Move it out"),
        (
            lambda x: statistics.NormalDist().samples(1, seed=1),
            "statistics.NormalDist.samples()",
            "Move it out",
        ),
        (lambda x: contextvars.copy_context(), "copy_context()", "Move it out"),
        (lambda x: torch._C._jit_can_fuse_on_cpu(), "torch._C._jit_can_fuse_on_cpu()", "Move it out"),
        (
            lambda x: [0] * int(x.sum()),
            "needs a number that comes from a tensor",
            "Keep the value as a tensor",
        ),
        (lambda x: list(x[x > 0]), "a shape depends on a tensor's data", "a mask of fixed shape"),
        (lambda x: F.relu(x) if np.random.rand() < 0.5 else x, "a random number decides", "draw the number"),
        (lambda x: torch.optim.SGD([x], 0.1).zero_grad(), "torch.optim", "Move it out"),
    ],
)
def test_a_reason_names_the_call_on_the_users_line(function, reason, hint):
    with pytest.raises(torchtrace.GraphBreakError) as raised:
        torchtrace.optimize(nopython=True)(function)(torch.ones(2))
    text = str(raised.value)
    assert reason in text.splitlines()[0] and hint in text
    assert "pybind11" not in text and "disable()" not in text


def test_an_object_that_must_outlive_the_graph_names_the_break_behind_it():
    report = str(torchtrace.explain(in_loop)(torch.ones(2)))
    assert "for the break in <genexpr>" in report and "Tensor.numpy()" in report
