"""On a GPU: generated kernels, our own products and attention, and CUDA graphs."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import random_expressions
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchtrace

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:torchtrace")]
HALVES = [torch.bfloat16, torch.float16]


def randn(*sizes, dtype=torch.float32):
    return torch.randn(sizes, dtype=dtype, device="cuda")


def total(optimized, field):
    stubs = torchtrace.stubs(optimized)
    assert stubs and not any(stub.fallbacks for stub in stubs)
    return sum(getattr(stub, field) or 0 for stub in stubs)


def steps_of(function, *inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*inputs)
    return {event.name for event in profile.events()}


def check_accuracy(function, optimized, *inputs):
    """Against float64, with some room for the few elements of a small result."""
    widened = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
    actual, expected, exact = optimized(*inputs), function(*inputs), function(*widened)
    layouts = [
        [stride for size, stride in zip(t.shape, t.stride(), strict=True) if size > 1]
        for t in (actual, expected)
    ]
    assert (actual.dtype, actual.shape, layouts[0]) == (expected.dtype, expected.shape, layouts[1])
    one_rounding = exact.norm() * torch.finfo(actual.dtype).eps / 4
    assert (actual - exact).norm() <= 4 * max((expected - exact).norm(), one_rounding)


@pytest.mark.parametrize("preview", ["0", "1"])
def test_conformance_cases(preview, monkeypatch):
    monkeypatch.setenv("TORCHTRACE_CUDA_PREVIEW", preview)
    folder = Path(__file__).parents[1] / "conformance"
    command = [sys.executable, folder / "run.py", "--cases", folder / "cuda", "--backend", "native"]
    if torch.cuda.get_device_name() == "Simulated GPU":
        command += ["--skip", "long_", "large_", "recurrent", "triton"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr


def test_random_expressions():
    assert random_expressions.check_all(range(40), "cuda") > 200


SUMS = {
    "sum": lambda x: (x * 2).sum(-1),
    "mean": lambda x: x - x.mean((-1, -2), True),
    "var": lambda x: x.var(-1),
    "softmax": lambda x: (x * 3).softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "layer_norm": lambda x: F.layer_norm(x + 30, x.shape[-1:], x[0, 0], x[1, 0]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], x[0, 0], 1e-6),
    "normalize": lambda x: F.normalize(x, dim=-1),
    "batch_norm": lambda x: F.batch_norm(x, *(x[i, :, 0].abs() + 1 for i in (0, 1, 0, 1))).relu(),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SUMS)
def test_sums_are_as_accurate_as_eagers(name, dtype, dynamic):
    optimized = torchtrace.optimize(nopython=True, dynamic=dynamic)(SUMS[name])
    for sizes in [(3, 5, 7), (50, 41, 384), (2, 3, 2050), (2, 2, 9000)]:
        check_accuracy(SUMS[name], optimized, randn(*sizes, dtype=dtype))
    assert total(optimized, "kernels_run") > 0 or (dtype != torch.float32 and name in ("var", "logsumexp"))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_count_that_fills_no_last_pack(dtype, dynamic):
    def function(x, y):
        return x[:-1].mul_(y[::2]) + (torch.arange(len(x) - 1, device="cuda") & 127)

    optimized = torchtrace.optimize(nopython=True, dynamic=dynamic)(function)
    for count in [40_003, 40_007, 3]:
        x, y = randn(count + 1, dtype=dtype), randn(2 * count, dtype=dtype)
        actual, expected = [(run(copy := x.clone(), y), copy) for run in (optimized, function)]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert total(optimized, "kernels_run") > 0


def test_very_long_sums_do_not_drift():
    optimized, x = torchtrace.optimize()(torch.sum), torch.full((1, 1 << 20), 0.1, device="cuda")
    torch.testing.assert_close(optimized(x.expand(128, -1), -1), x.sum(-1).expand(128), rtol=1.3e-6, atol=0)


@pytest.mark.real_gpu
def test_elements_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GB")
    optimized = torchtrace.optimize(dynamic=True)(lambda x: x.add_(1).mul_(2))
    for count in [64, (1 << 32) + 6]:
        x = optimized(torch.ones(count, dtype=torch.uint8, device="cuda"))
        assert (x.min().item(), x.max().item()) == (4, 4)
    assert total(optimized, "kernels_run") == 2


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("depth", "columns"), [(8, 3), (72, 100), (384, 384), (2056, 77)])
def test_products(dtype, has_bias, depth, columns):
    optimized = torchtrace.optimize(nopython=True)(F.linear)
    weight, bias = randn(columns, depth, dtype=dtype), randn(columns, dtype=dtype) if has_bias else None
    for rows in [1, 2, 9, 16, 35]:
        check_accuracy(F.linear, optimized, randn(rows, depth, dtype=dtype), weight, bias)
    x = randn(5, depth + 8, dtype=dtype)
    check_accuracy(F.linear, optimized, x[:, 8:], weight, bias)
    check_accuracy(F.linear, optimized, x[:, 1:-7], weight, bias)
    assert "product" in steps_of(optimized, x[:, 8:], weight, bias)


def attention_inputs(dtype, width, batch, queries, keys, mask, key_heads=4):
    query = randn(batch, queries, 4, width, dtype=dtype).transpose(1, 2)
    key, value = randn(2, batch, key_heads, keys, width, dtype=dtype)
    kept = torch.rand(batch, 1, queries, keys, device="cuda") < 0.7
    kept[..., -1] = True
    masks = {None: None, "bool": kept, "padding": kept[:, :, :1], "added": randn(queries, keys, dtype=dtype)}
    masks["expanded"] = kept[..., -1:].expand_as(kept)  # which none of PyTorch's fused kernels takes
    return query, key, value, masks[mask]


@pytest.mark.parametrize(
    ("dtype", "width"), [(HALVES[0], 32), (HALVES[0], 64), (HALVES[1], 64), (HALVES[0], 128)]
)
@pytest.mark.parametrize("kind", [None, "bool", "padding", "added", "expanded", "causal", "grouped"])
def test_attention(dtype, width, kind):
    def attend(*inputs):
        return F.scaled_dot_product_attention(
            *inputs, is_causal=kind == "causal", enable_gqa=kind == "grouped"
        )

    optimized = torchtrace.optimize(nopython=True, dynamic=True)(attend)
    mask = None if kind in ("causal", "grouped") else kind
    for sizes in [(1, 1, 70), (2, 5, 5), (3, 37, 150), (40, 130, 130)]:
        inputs = attention_inputs(dtype, width, *sizes, mask, 2 if kind == "grouped" else 4)
        check_accuracy(attend, optimized, *inputs)
    assert "attention" in steps_of(optimized, *inputs)


def test_long_keys_are_left_to_flash_attention():
    optimized = torchtrace.optimize(nopython=True, dynamic=True)(F.scaled_dot_product_attention)
    flash_first = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    with sdpa_kernel(flash_first, set_priority=True):
        for keys, is_ours in [(100, True), (2000, False)]:
            inputs = attention_inputs(torch.bfloat16, 64, 1, 1, keys, None)
            assert ("attention" in steps_of(optimized, *inputs)) == is_ours


@pytest.mark.parametrize("poison", ["masked row", "masked row, added", "query", "key", "value"])
def test_attention_on_masked_rows_and_nans(poison):
    query, key, value, mask = attention_inputs(torch.bfloat16, 64, 2, 20, 40, "bool")
    if poison.startswith("masked row"):
        mask[0, 0, 3] = False
    else:
        {"query": query, "key": key, "value": value}[poison][0, 1, 3, 5] = torch.nan
    if poison.endswith("added"):
        mask = torch.where(mask, 0, -torch.inf).bfloat16()
    optimized = torchtrace.optimize(nopython=True)(F.scaled_dot_product_attention)
    results = [run(query, key, value, mask) for run in (optimized, F.scaled_dot_product_attention)]
    torch.testing.assert_close(*results, equal_nan=True, rtol=0, atol=0.02)


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_attention_is_traced_with_eagers_strides(kernel, order, requires_grad):
    def attend(x):
        result = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        return result, result.stride(), result.requires_grad

    x = torch.empty_permuted((2, 4, 24, 32), order, dtype=torch.bfloat16, device="cuda").normal_()
    results = []
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        for run in (torchtrace.optimize(nopython=True)(attend), attend):
            torch.manual_seed(1)
            results.append(run(x.requires_grad_(requires_grad)))
    torch.testing.assert_close(*results, check_stride=True)


@pytest.mark.real_gpu
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("batch_first", [False, True])
def test_recurrent_layers(layer, batch_first):
    net = layer(8, 16, 2, batch_first=batch_first, bidirectional=True).cuda()
    optimized = torchtrace.optimize(nopython=True)(net)
    for x in [randn(5, 3, 8), randn(7, 4, 8), randn(9, 2, 8)]:
        torch.testing.assert_close(optimized(x), net(x), check_stride=True)
    assert total(optimized, "calls") == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_the_programs_own_kernel_counts_as_a_replacement(dtype):
    """From torch 2.13 on, bmm's kernel is PyTorch's own Python."""

    def function(x):
        return torch.bmm(x, x).relu()

    optimized, x = torchtrace.optimize(nopython=True)(function), randn(3, 8, 8, dtype=dtype)
    check_accuracy(function, optimized, x)
    assert total(optimized, "kernels_run") == 1
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("bmm", lambda left, right: left + right, "CUDA", allow_override=True)
        for run in (optimized, torchtrace.optimize()(lambda x: function(x))):
            run(x)
            assert torchtrace.stubs(run)[0].fallbacks == {"the kernel of an operator has been replaced": 1}


def test_the_operands_of_pytorchs_own_python_are_not_copied():
    def function(x):
        return torch.bmm(x.sin(), x)

    optimized, x = torchtrace.optimize(nopython=True)(function), randn(3, 8, 8)
    check_accuracy(function, optimized, x)
    assert not steps_of(optimized, x) & {"aten::clone", "aten::copy_"}


def test_long_rows_are_fused_when_there_are_many():
    def function(x):
        return (x * 3).log_softmax(-1)

    optimized = torchtrace.optimize(nopython=True)(function)
    check_accuracy(function, optimized, randn(128, 8200))
    assert "aten::_log_softmax" not in steps_of(optimized, randn(128, 8200))


@pytest.mark.parametrize("dynamic", [False, True])
def test_independent_kernels_share_a_launch(dynamic):
    def function(cache, x, counts):
        rotated = torch.cat([-x[:, 4:], x[:, :4]], 1)
        counts[0].add_(1)
        counts[1].mul_(3)
        return rotated, torch.cat([cache, x])

    optimized = torchtrace.optimize(nopython=True, dynamic=dynamic)(function)
    inputs = randn(300, 8), randn(3, 8)
    counts = [[torch.ones(size, device="cuda") for size in (5, 1000)] for _ in range(2)]
    torch.testing.assert_close(
        (optimized(*inputs, counts[0]), counts[0]), (function(*inputs, counts[1]), counts[1])
    )
    assert total(optimized, "kernels_run") == 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_take_turns():
    def function(x):
        return (x.sin() + 1).to("cuda:1").softmax(-1).tanh() @ torch.eye(9, device="cuda:1"), torch.ones(
            2, device="cuda"
        )

    optimized = torchtrace.optimize(nopython=True)(function)
    for current in [0, 1] * 6:
        with torch.cuda.device(current):
            x = torch.randn(4, 9, device="cuda:0")
            torch.testing.assert_close(optimized(x), function(x))
            assert torch.cuda.current_device() == current


def test_gradient_transform_is_captured():
    gradient = torch.func.grad(lambda x: (x @ x).sin().sum())
    x = randn(4, 4)
    torch.testing.assert_close(torchtrace.optimize(nopython=True)(lambda x: gradient(x))(x), gradient(x))


def test_questions_about_the_device_are_captured():
    def function(x):
        return x * torch.cuda.get_device_capability(x.device)[0], torch.cuda.current_device()

    x = randn(3)
    torch.testing.assert_close(torchtrace.optimize(nopython=True)(function)(x), function(x))


def test_stretches_on_two_devices_follow_each_other():
    def function(x, y):
        x, y = x.sin() + 1, y.cos() * 2
        return x.add_(1), y.mul_(3), x * 2

    optimized, x, y = torchtrace.optimize(nopython=True)(function), randn(9), torch.randn(9)
    torch.testing.assert_close(optimized(x, y), function(x, y))
    assert total(optimized, "kernels_run") > 1


def network(width=64, depth=6):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*layers).cuda().requires_grad_(False)


def check_calls(optimized, function, inputs):
    results = [optimized(x) for x in inputs]
    torch.testing.assert_close(results, [function(x) for x in inputs])


@pytest.mark.parametrize("uses_graphs", [True, False])
@pytest.mark.parametrize("passes", [(), [lambda gm: None]])
def test_recurring_launches_are_replayed(uses_graphs, passes):
    net = network()
    optimized = torchtrace.optimize(passes=passes, options={"cuda_graphs": uses_graphs})(net)
    check_calls(optimized, net, [randn(4, 64) for _ in range(10)])
    assert total(optimized, "replays") == (8 if uses_graphs else 0)


def test_weights_are_read_where_they_are_now():
    net = network()
    optimized, kept = torchtrace.optimize()(net), []
    for round_ in range(6):
        check_calls(optimized, net, [randn(4, 64) for _ in range(5 * 2**round_)])
        kept.append(net[4].weight.data)
        net[4].weight.data = randn(64, 64) / 8
        net[6].bias.data.add_(1)
    assert total(optimized, "replays") > 200


def test_a_short_try_block_does_not_split_a_recording():
    before, after, cache = network(), network(), randn(4, 64)

    def function(x):
        x = before(x)
        try:
            cache.copy_(x)
        except NotImplementedError:
            cache[:] = x
        return after(x + cache)

    optimized = torchtrace.optimize(nopython=True)(function)
    check_calls(optimized, function, [randn(4, 64) for _ in range(5)])
    assert total(optimized, "replays") == 3


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x.mode(-1, True).values + x,
        lambda x: x.nanmedian() + x,
        lambda x: x.index_fill(0, x[0, :1].long() * 0, x[0, 0]),
    ],
)
def test_a_call_that_waits_for_the_device_is_not_recorded(between):
    before, after = network(), network()

    def function(x):
        return after(between(before(x)))

    optimized = torchtrace.optimize(nopython=True)(function)
    check_calls(optimized, function, [randn(4, 64) for _ in range(5)])
    assert total(optimized, "replays") == 6


def test_a_calls_own_large_temporaries_stay_out_of_the_pool():
    def function(x):
        return F.scaled_dot_product_attention(x * 2, x, x).sum(-1)

    optimized, x = torchtrace.optimize(nopython=True)(function), randn(1, 1, 4200, 8)
    with sdpa_kernel(SDPBackend.MATH):
        optimized(x)
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved()
        check_calls(optimized, function, [x] * 3)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - reserved < 4200**2 * 4


def test_random_numbers_between_pieces_are_eagers():
    net = nn.Sequential(network(), nn.Dropout(), network())
    optimized, x, results = torchtrace.optimize()(net), randn(4, 64), []
    for run in (optimized, net):
        torch.manual_seed(1)
        results.append([*(run(x) for _ in range(8)), torch.rand(3, device="cuda")])
    torch.testing.assert_close(*results)
    assert total(optimized, "replays") == 12


def test_pieces_of_fixed_size_are_replayed_under_a_growing_cache():
    before, after = network(), network()

    def step(cache):
        cache = torch.cat([cache, before(cache[-1:].clone())])
        return after(cache.mean(0, keepdim=True)), cache

    optimized, cache = torchtrace.optimize(dynamic=True)(step), randn(2, 64)
    for _ in range(30):
        results = optimized(cache)
        torch.testing.assert_close(results, step(cache))
        cache = results[1]
    assert total(optimized, "replays") > 50


@pytest.mark.real_gpu
def test_memory_is_capped_however_many_sizes_come():
    net = network(1024, 3)
    optimized = torchtrace.optimize(dynamic=True)(net)
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    for rows in range(4000, 64_000, 2000):
        x = randn(rows, 1024)
        for _ in range(10):
            result = optimized(x)
        torch.testing.assert_close(result, net(x))
    assert total(optimized, "replays") > 0
    del x, result
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - reserved <= 1.25 * torch.cuda.mem_get_info()[1] / 64


def test_a_replay_follows_the_precision_of_products():
    net, x = network(256), randn(256, 256)
    optimized = torchtrace.optimize()(net)
    try:
        for precision in ["high", "highest", "high"]:
            torch.set_float32_matmul_precision(precision)
            check_calls(optimized, net, [x] * 24)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert total(optimized, "replays") > 24


def test_threads_and_streams_share_one_graph():
    net, inputs = network(), [randn(4, 64) for _ in range(4)]
    optimized, expected = torchtrace.optimize()(net), [net(x) for x in inputs]
    optimized(inputs[0])
    torch.cuda.synchronize()

    def serve(worker):
        with torch.cuda.stream(torch.cuda.Stream() if worker % 2 else None):
            for _ in range(30):
                torch.cuda._sleep(100_000)
                results = [optimized(inputs[worker]) for _ in range(5)]
                torch.cuda.synchronize()
                torch.testing.assert_close(results, [expected[worker]] * 5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
    assert total(optimized, "replays") > 0


def test_within_the_programs_own_graph_and_pool():
    net, x = nn.Sequential(network(), nn.Dropout(1e-9)), randn(4, 64)
    optimized, graph, pool = torchtrace.optimize()(net), torch.cuda.CUDAGraph(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        check_calls(optimized, net, [x] * 5)
    with torch.cuda.graph(graph):
        result = optimized(x)
    del pool
    gc.collect()
    torch.cuda.empty_cache()
    check_calls(optimized, net, [x.normal_()] * 5)
    graph.replay()
    torch.testing.assert_close(result, net(x))


SCRIPT = """
import gc, time, warnings, torch, torchtrace
from torch import nn
warnings.simplefilter("always")
net = nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.Tanh())]).cuda()
optimized, x = torchtrace.optimize()(net.requires_grad_(False)), torch.randn(4, 64, device="cuda")
def call():
    torch.testing.assert_close(optimized(x), net(x))
    return torchtrace.stubs(optimized)[0]
"""


def run_script(ending, cache, **environment):
    environment = {**os.environ, "TORCHTRACE_CACHE_DIR": str(cache), **environment}
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT + ending], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return run.stderr


def test_library_kernels_run_until_ours_are_compiled(tmp_path):
    ending = """
assert call().kernels_run == 0
assert any(time.sleep(0.1) or call().kernels_run for _ in range(300))
"""
    run_script(ending, tmp_path, TORCHTRACE_WAIT_FOR_KERNELS="0")


def test_nothing_is_recorded_while_kernels_compile(tmp_path):
    ending = """
counts = [(call().kernels_run, torchtrace.stubs(optimized)[0].replays) for _ in range(6)]
assert all(kernels > 0 or replays == 0 for kernels, replays in counts)
"""
    run_script(ending, tmp_path, TORCHTRACE_WAIT_FOR_KERNELS="0")


@pytest.mark.skipif(torch.__version__ < "2.13", reason="cuBLAS's workspace can't be freed")
def test_the_pool_goes_with_the_last_recording(tmp_path):
    ending = """
def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()
x = torch.randn(2048, 64, device="cuda")
net(x)
before = reserved()
for _ in range(3):
    other = torchtrace.optimize()(lambda x: net(x) + 1)
    assert [call().replays for _ in range(4)][-1] == 2
    assert [other(x).sum().item() for _ in range(4)] and reserved() > before
    del other
    assert reserved() > before and call().replays == 3
    torchtrace.reset()
    assert reserved() == before
"""
    run_script(ending, tmp_path)


def test_exit_while_compiling(tmp_path):
    run_script("optimized(x)", tmp_path, TORCHTRACE_WAIT_FOR_KERNELS="0")


@pytest.mark.parametrize(
    "setting",
    [
        {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        pytest.param({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, marks=pytest.mark.real_gpu),
    ],
)
def test_no_graphs_without_the_caching_allocator(tmp_path, setting):
    run_script("assert [call().replays for _ in range(6)] == [0] * 6", tmp_path, **setting)


@pytest.mark.real_gpu
def test_graphs_with_expandable_segments(tmp_path):
    ending = "assert [call().replays for _ in range(6)][-1] == 4"
    run_script(ending, tmp_path, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")


def test_out_of_memory_while_recording_warns_once(tmp_path):
    ending = """
call()
in_use = torch.cuda.memory_reserved() + 1e5
torch.cuda.set_per_process_memory_fraction(in_use / torch.cuda.mem_get_info()[1])
assert [call().replays for _ in range(20)] == [0] * 20
"""
    assert run_script(ending, tmp_path).count("could not record a CUDA graph") == 1


def test_a_kernel_that_cannot_be_loaded_warns_once(tmp_path):
    run_script("assert call().kernels_run > 0", tmp_path)
    spoil = """
import hashlib, os, pathlib
for entry in pathlib.Path(os.environ["TORCHTRACE_CACHE_DIR"], "kernels").iterdir():
    entry.write_bytes(f"torchtrace kernel 1 {hashlib.sha1(b'no code').hexdigest()}\\nno code".encode())
assert [call().kernels_run for _ in range(6)] == [0] * 6 and call().replays > 0
"""
    assert run_script(spoil, tmp_path).count("could not compile a CUDA kernel") == 1
