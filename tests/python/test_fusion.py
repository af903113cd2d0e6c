"""Fused kernels and planned memory give what eager gives."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import random_expressions
import torch
import torch.nn.functional as F
from torch import fx

import torchtrace
from torchtrace import _C


def fused(function, *inputs, **tolerances):
    """Checks one call against eager, and returns the native graph."""
    compiled = _C.native_backend(fx.symbolic_trace(function), inputs)
    torch.testing.assert_close(
        compiled(*inputs), function(*inputs), check_stride=True, equal_nan=True, **tolerances
    )
    assert (compiled.python_operations, compiled.fallbacks) == (0, {})
    assert compiled.kernels_run == compiled.kernels
    return compiled


def eighths(*sizes):
    """Their products are exact, in whatever order they are added."""
    return torch.randint(-16, 17, sizes) / 8


@pytest.fixture(params=[1, 2])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


def test_random_expressions(threads):
    assert random_expressions.check_all(range(1000 * threads, 1000 * threads + 250)) > 1000


@pytest.mark.parametrize("instructions", ["default", "avx2"])
def test_random_expressions_on_older_cpus(instructions):
    if instructions == "avx2" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("the other tests use this set, or the CPU lacks it")
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": instructions}
    command = [sys.executable, random_expressions.__file__, "0", "150"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert int(run.stdout) > 500


@pytest.mark.slow
def test_many_random_expressions(threads):
    assert random_expressions.check_all(range(10_000 * threads, 10_000 * threads + 10_000)) > 50_000


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x, y, row: torch.where(x > y, x * row, y.exp()).double() + 1, 1),
        (lambda x, y, row: (x.view(-1).sin() + 1).view(64, 256) * y, 1),
        (lambda x, y, row: x.t()[::2] * y.t()[1::2] + 1, 1),
        (lambda x, y, row: row * x * torch.rsqrt((x + y).pow(2).mean(-1, keepdim=True) + 1e-6), 1),
        (lambda x, y, row: (x * 0.5).masked_fill(y > 0, -1e9).softmax(-1) * 2, 1),
        (lambda x, y, row: F.layer_norm(x + y, (256,), row, row).relu_(), 1),
        (lambda x, y, row: (x - x.max(-1, keepdim=True).values).sum(-1).sqrt(), 1),
        (lambda x, y, row: (x * y).sum(), 1),
        (lambda x, y, row: (x * y).sum(0), 1),
        (lambda x, y, row: (x * 2 + y, x - x * y), 2),
        (lambda x, y, row: x * y * (row.abs() + 1), 2),  # the small part is computed once
        (lambda x, y, row: ((x + 1) @ y.t()).tanh() * 2, 1),  # x + 1 alone is left to LibTorch
    ],
)
def test_how_many_passes_are_made(function, kernels):
    x, y = eighths(2, 64, 256)
    assert fused(function, x, y, torch.randn(256)).kernels == kernels


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="x86's order")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("length", [3, 7, 8, 45, 511, 512, 5000, 8193, 140_001])
def test_sums_that_cancel_round_as_eagers(length, dtype, threads):
    x = torch.randn(3, length, dtype=dtype) * 1e4
    assert fused(lambda x: ((x * 2).sum(-1), (x * 3).mean()), x, rtol=0, atol=0).fused_operations == 4
    columns = torch.randn(min(length, 5000), 96, dtype=dtype) * 1e4
    assert fused(lambda x: (x * 2).sum(0), columns, rtol=0, atol=0).fused_operations == 2


@pytest.mark.parametrize("spread", [0, 1])
def test_norms_of_rows_far_from_zero(spread):
    def function(x, channels, row):
        x = x + 1000.1
        return (
            F.layer_norm(x, (100,), row, row),
            F.group_norm(x, 2, channels, channels),
            F.batch_norm(x, channels + 1000, channels, channels, channels),
        )

    fused(function, torch.randn(2, 4, 100) * spread, torch.rand(4), torch.rand(100))


@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_approximations_over_all_magnitudes(name):
    x = torch.cat(
        [torch.linspace(0, 12, 200_001), torch.logspace(-37, 38, 2000), torch.tensor([torch.inf, torch.nan])]
    )
    assert fused(lambda x: getattr(-x, name)(), x, rtol=5e-7, atol=0).fused_operations == 2
    assert torchtrace.optimize()(lambda x: getattr(-x, name)())(torch.tensor([10.0, 1e30])).tolist() == [
        -1,
        -1,
    ]


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize(
    "name", ["gelu", "silu", "mish", "softplus", "elu", "hardswish", "relu", "leaky_relu"]
)
def test_activations_at_the_extremes(name, step):
    x = torch.tensor([torch.inf, -torch.inf, torch.nan, 3e38, -3e38, 1e30, -1e30, 0.0, -0.0] * 32)
    assert fused(lambda x: getattr(F, name)(x), x[::step]).fused_operations == 1


@pytest.mark.parametrize("strides", [(4, 4, 1), (4, 0, 1)])
def test_gelu_of_infinity_with_any_stride_of_a_unit_dimension(strides):
    fused(lambda x: F.gelu(x), torch.full((40,), torch.inf).as_strided((2 + strides[1], 1, 4), strides))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [8, 9, 17, 64])
def test_a_variance_that_overflows(dtype, length):
    x = (torch.randn(length, length) + 1e30 * torch.eye(length)).to(dtype)
    assert fused(lambda x: F.layer_norm(x, (length,)), x).fused_operations == 1


def test_any_byte_but_zero_is_true():
    mask = torch.tensor([0, 255, 1, 2] * 40, dtype=torch.uint8).view(torch.bool)
    fused(lambda mask, x: (mask.sum(), mask * x, mask == (x > 0), mask.any().long()), mask, torch.randn(160))


def test_operations_that_see_their_arguments_storage():
    def function(x):
        tail = (x * 2)[2:]
        return torch.as_strided_copy(tail, (3,), (1,), 1), torch.as_strided_scatter(
            tail, x[:3], (3,), (1,), 3
        )

    fused(function, torch.arange(10.0))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("length", [8000, 50_000])
def test_softmax_of_long_rows_with_one_winner(length, dim):
    x = torch.randn(32, length)
    x[:, 0] = 19
    fused(lambda x: ((x * 1).softmax(dim), (x * 2).log_softmax(dim)), x if dim else x.t().contiguous())


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: F.group_norm(x, 1).relu(), torch.randn(2, 16, 16, 8).permute(0, 3, 1, 2) + 20),
        (lambda x: F.batch_norm(x[:2], x[2, ::2].repeat(4)[::2], x[3] * 1e-7), torch.randn(4, 8) + 1000),
        (lambda x: (x * 1).norm(dim=0), torch.full((1000, 32), 1000.1)),
        (lambda x: (x * 1).norm(dim=1), torch.rand(300, 1).expand(300, 256) * 1000),
        (lambda x: (x * 1).std(), torch.full((1001,), 1000.1)),
        (lambda x: (x * 1).var(-1), torch.full((2, 7), 1e308, dtype=torch.float64)),
        (lambda x: (x * 1) ** 10.1, torch.full((3,), 5000.0)),
    ],
)
def test_where_eager_has_a_formula_of_its_own(function, x):
    fused(function, x)


@pytest.mark.parametrize("mistake", [lambda x: torch._softmax(x, 1, True) + 1, lambda x: (x & x, x + 1)[1]])
def test_mistakes_raise_though_their_kernel_would_not_run(mistake):
    with pytest.raises(RuntimeError):
        torchtrace.optimize()(mistake)(torch.ones(2, 2))


def test_unused_and_repeated_work_is_dropped():
    def function(x):
        x.cos() + x.exp()
        return x.sin() * x.sin()

    assert fused(function, torch.randn(8)).fused_operations == 2


def test_an_unused_operation_that_can_fail_still_does():
    def function(x, index):
        x.index_select(0, index)
        return x + 1

    compiled = fused(function, torch.ones(3), torch.tensor([0]))
    with pytest.raises(IndexError):
        compiled(torch.ones(3), torch.tensor([3]))


def test_a_number_that_does_not_fit_raises_as_in_eager():
    compiled = fused(lambda x, value: (x + 1).masked_fill(x > 0, value), torch.randn(4), 2.0)
    assert compiled.fused_operations == 3
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(torch.randn(4), 1e300)


@pytest.mark.parametrize("size", [4, 300])
def test_results_are_the_callers_own(size):
    def function(x):
        return (x @ x + 1).relu(), x.sin(), x.sin(), (x * 2)[1]

    x = eighths(size, size)
    compiled = fused(function, x)
    first = compiled(x)
    kept = [tensor.clone() for tensor in first]
    second = compiled(x + 1)
    torch.testing.assert_close(list(first), kept, rtol=0, atol=0)
    assert len({tensor.data_ptr() for tensor in (*first, *second)}) == 8
    assert first[3]._base.shape == x.shape
    assert first[0].resize_(2 * size, size).shape == (2 * size, size)


def test_a_result_takes_over_memory_of_another_dtype():
    fused(lambda x: (x.cumsum(0) * 2).long() + 1, torch.randn(40_000, dtype=torch.float64))


def test_weights_are_read_on_every_call():
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 1), torch.nn.BatchNorm2d(4), torch.nn.ReLU()).eval()
    optimized, x = torchtrace.optimize()(model), torch.randn(1, 2, 3, 3)
    with torch.no_grad():
        for tensor in (*model.parameters(), model[1].running_mean, model[1].running_var):
            optimized(x)
            tensor.data.add_(0.5)
            torch.testing.assert_close(optimized(x), model(x))
            tensor.data = tensor.data * 2
            torch.testing.assert_close(optimized(x), model(x))


def test_a_stub_that_is_called_with_other_sizes_reads_no_stray_memory():
    def function(x):
        return x * 2 + 1

    torchtrace.optimize()(function)(torch.ones(4096))
    (result,) = function.__globals__[torchtrace.stubs()[-1].name](torch.ones(3))
    assert result.tolist() == [3, 3, 3]


def peak_bytes(function, *inputs):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        function(*inputs)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return (
        torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max()
    )


@pytest.mark.parametrize(
    "step", [lambda total, part: total + part * 2, lambda total, part: total + part.sum()]
)
def test_waiting_to_fuse_keeps_few_temporaries_alive(step):
    def function(x, weights):
        total = 0
        for i in range(12):
            total = step(total, x @ weights[i])
        return total

    inputs = torch.rand(256, 8), torch.rand(12, 8, 256)
    ours, eagers = (peak_bytes(f, *inputs) // (256 * 256 * 4) for f in (fused(function, *inputs), function))
    assert 1 <= ours <= eagers


def test_a_random_result_is_freed_before_a_later_product():
    def function(x, weight):
        return torch.rand_like(x).sum(-1, keepdim=True) @ weight

    inputs = torch.ones(512, 512), torch.ones(1, 2048)
    compiled = _C.native_backend(fx.symbolic_trace(function), inputs)
    assert peak_bytes(compiled, *inputs) <= peak_bytes(function, *inputs)


def test_concurrent_calls_share_no_memory():
    def function(x):
        for _ in range(30):
            x = (x @ x).softmax(-1) + x.sin()
        return x

    inputs = [torch.randn(24, 24) for _ in range(64)]
    compiled = _C.native_backend(fx.symbolic_trace(function), inputs[:1])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiled, inputs))
    torch.testing.assert_close(results, [compiled(x) for x in inputs], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "start", "end"),
    [(lambda x: torch.log(1 - x.tanh() * x.tanh()), 7, 9), (lambda x: torch.log(1 - x.erf()), 3.4, 3.9)],
)
def test_tanh_and_erf_reach_one_no_earlier_than_in_eager(function, start, end):
    x = torch.linspace(start, end, 1000)
    assert function(x).isfinite().all()
    assert torchtrace.optimize()(function)(x).isfinite().all()
    assert torchtrace.optimize()(function)(x + 3).isinf().all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 1 / (x * 0).sum(0),
        lambda x: 1 / (x * 0).mean(0),
        lambda x: (x.cumsum(1).flatten() * 1)[3:3].as_strided((2,), (1,)) + 0,
        lambda x: F.smooth_l1_loss(x + 1, x * 2) * 2,
    ],
)
@pytest.mark.filterwarnings("error")
def test_negative_zeros_empty_views_and_losses(function):
    x = -torch.ones(4, 32)
    torch.testing.assert_close(torchtrace.optimize()(function)(x), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.clamp(min=1e300), x + 1)[1],
        lambda x: torch.view_copy((x + 1)[1:5], torch.float64) + 1,
    ],
)
def test_an_error_is_not_optimized_away(function):
    for call in (function, torchtrace.optimize()(function)):
        with pytest.raises(RuntimeError):
            call(torch.ones(8))
