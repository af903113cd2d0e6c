"""Writes to inputs and to slices, half types and indexing, in fused kernels. And what happens instead."""

import json

import pytest
import torch
import torch.nn.functional as F

import torchtrace


def run(function, *inputs, dynamic=None):
    """Checks the results and the inputs against eager's, to the bit. Returns the stub."""
    copies = [each.clone() if isinstance(each, torch.Tensor) else each for each in inputs]
    versions = [each._version for each in copies if isinstance(each, torch.Tensor)]
    actual = torchtrace.optimize(nopython=True, dynamic=dynamic)(function)(*inputs)
    torch.testing.assert_close((actual, inputs), (function(*copies), copies), rtol=0, atol=0, equal_nan=True)
    written = [each._version for each in copies if isinstance(each, torch.Tensor)]
    assert [each._version for each in inputs if isinstance(each, torch.Tensor)] == [
        after - before for before, after in zip(versions, written, strict=True)
    ]
    stub = torchtrace.stubs(function)[-1]
    assert stub.fallbacks == {}
    return stub


def advance(u, v):
    inner = u[1:-1, 1:-1]
    v[1:-1, 1:-1] += 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * inner)
    v *= 0.999
    u += 0.1 * v


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(5, 4), (9, 33), (300, 257), (4, 5000)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_stencil_in_place_is_two_passes(shape, dtype, dynamic):
    assert (
        run(
            advance, torch.randn(shape, dtype=dtype), torch.randn(shape, dtype=dtype), dynamic=dynamic
        ).kernels_run
        == 2
    )


def reads_before_and_after(x, y):
    before, shifted = x * 2, x[1:] + y[:-1]
    x.add_(y)
    return before + x, shifted * x[:-1]


def swaps_rows(x, y):
    saved = x[0].clone()
    x[0] = y[1]
    y[1] = saved
    return x[0] - y[1]


def gathers_then_overwrites(x, y):
    return x.copy_(x.gather(0, (y > 0).long()))


@pytest.mark.parametrize("function", [reads_before_and_after, swaps_rows, gathers_then_overwrites])
def test_reads_see_what_they_would_in_eager(function):
    assert run(function, torch.randn(40, 300), torch.randn(40, 300)).kernels_run > 0


def test_inputs_that_overlap_fall_back_once_and_say_so(capfd):
    def function(x, y):
        x.add_(1)
        return (x * y + 1).relu()

    optimized, memory, expected = torchtrace.optimize()(function), torch.arange(9.0), torch.arange(9.0)
    torchtrace.set_logs("fallbacks")
    try:
        for _ in range(3):
            torch.testing.assert_close(
                optimized(memory[1:], memory[:-1]), function(expected[1:], expected[:-1])
            )
    finally:
        torchtrace.set_logs("")
    reason = "a tensor that is written overlaps another"
    (stub,) = torchtrace.stubs()
    assert (stub.fallbacks, stub.kernels_run) == ({reason: 1}, 2)
    assert f"__compiled_fn_1 runs through Python, since {reason}" in capfd.readouterr().err
    assert f"1 through Python ({reason})" in str(torchtrace.report())
    assert json.loads(torchtrace.report().to_json())["stubs"][0]["fallbacks"] == {reason: 1}


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_wrong_prediction_is_an_error_when_strict_and_else_runs_eagerly(monkeypatch):
    function, x = lambda x: (x + 1).rot90(2) * 2, torch.arange(6.0).view(2, 3)
    strict, lenient = (torchtrace.optimize(dynamic=each)(function) for each in (None, False))
    strict(x), lenient(x)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("flip", lambda x, dims: x[:1].clone(), "CPU")  # which rot90 calls
        with pytest.raises(torchtrace.TorchTraceError, match=r"aten::rot90 gave float32\[1, 3\]"):
            strict(x)
        monkeypatch.setenv("TORCHTRACE_STRICT", "0")
        monkeypatch.setattr("torchtrace._base.errors._has_warned", False)
        with pytest.warns(UserWarning, match="aten::rot90 gave"):
            torch.testing.assert_close(lenient(x), function(x))
        torch.testing.assert_close(lenient(x), function(x))


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["mm", "sin"])
def test_a_kernel_that_is_replaced_later_is_used(name, dynamic):
    function, x, weight = lambda x, w: (x @ w.T).sin() + 1, torch.ones(2, 4, 256), torch.ones(256, 256)
    optimized = torchtrace.optimize(dynamic=dynamic)(function)
    before = optimized(x, weight)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, lambda first, *_: first * 2, "CPU")
        torch.testing.assert_close(optimized(x, weight), function(x, weight))
    torch.testing.assert_close(optimized(x, weight), before)
    (stub,) = torchtrace.stubs(optimized)
    assert stub.fallbacks == {"the kernel of an operator has been replaced": 1}


@pytest.mark.parametrize("bad", [-1, 7])
@pytest.mark.parametrize(
    "pick",
    [
        lambda table, index: F.embedding(index, table),
        lambda table, index: table.index_select(0, index),
        lambda table, index: table.gather(0, index[:, None]),
    ],
)
def test_a_bad_index_raises_eagers_error_between_the_right_writes(pick, bad):
    def function(before, after, table, index):
        before.add_(1)
        picked = pick(table, index) * 2
        after.add_(1)
        return picked

    table = torch.randn(7, 5)
    assert run(function, torch.zeros(3), torch.zeros(3), table, torch.tensor([6, 0])).kernels_run >= 3
    outcomes = []
    for call in (function, torchtrace.optimize(nopython=True)(function)):
        counters = torch.zeros(3), torch.zeros(3)
        with pytest.raises((IndexError, RuntimeError)) as raised:
            call(*counters, table, torch.tensor([6, bad]))
        outcomes.append((raised.type, str(raised.value), [each.tolist() for each in counters]))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int16, torch.int8, torch.uint8]
)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x * y + 1).relu() * 2,
        lambda x, y: torch.where(x > y, x - y, x * 3).tril(2) + y,
        lambda x, y: x.masked_fill(y > 9, 0) * x.amax(-1, True),
    ],
)
def test_each_dtype_rounds_and_wraps_as_in_eager(function, dtype):
    x, y = ((torch.rand(67, 131) * 100).to(dtype) for _ in range(2))
    assert run(function, x, y).kernels_run == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_value_is_converted_as_in_eager(dtype):
    values = torch.arange(1 << 16).to(torch.int16).view(dtype).clone()
    assert run(lambda x: x * 1.00390625 * 0.5, values).kernels_run == 1


def test_autocast_is_fused():
    def function(x, weight):
        with torch.autocast("cpu"):
            return (F.linear(x, weight) * 3 + 1).relu() + x

    assert run(function, torch.randn(8, 16), torch.randn(16, 16)).kernels_run == 3  # two are casts


def test_autocast_still_keeps_its_casts_of_weights():
    layer, x = torch.nn.Linear(4, 4), torch.randn(2, 4)

    def twice(call):
        with torch.no_grad(), torch.autocast("cpu"):
            first = call(x)
            layer.weight.neg_()
            second = call(x)
            layer.weight.neg_()
        return first, second

    torch.testing.assert_close(twice(torchtrace.optimize()(layer)), twice(layer))
