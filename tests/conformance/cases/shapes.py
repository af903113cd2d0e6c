"""Sizes and numbers that vary between calls are served by a few general graphs."""

import math

import torch
import torch.nn.functional as F
from harness import case, outcome
from torch import nn


@case("whole", max_graphs=2)
def varying_batch(opt):
    """One general graph serves every batch size after the first."""
    g = opt(nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)))
    return [g(torch.randn(n, 3)) for n in (4, 5, 3, 9, 2, 17, 4)]


@case("whole", max_graphs=3)
def varying_batch_and_sequence(opt):
    """Causal attention with heads split and merged by size."""

    def f(x):
        batch, length, width = x.shape
        q = x.view(batch, length, 2, width // 2).transpose(1, 2)
        scores = q @ q.transpose(-1, -2) / math.sqrt(q.size(-1))
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        return (
            (scores.masked_fill(future, -math.inf).softmax(-1) @ q).transpose(1, 2).reshape(batch, length, -1)
        )

    g = opt(f)
    return [g(torch.randn(b, t, 4)) for b, t in [(2, 3), (2, 5), (3, 6), (5, 2), (4, 4), (6, 7)]]


@case("whole", max_graphs=4)
def sizes_zero_and_one(opt):
    """A general graph is not reused where squeezing and emptiness behave differently."""

    def f(x):
        y = x.squeeze(0)
        return y * 2, y.dim(), x.sum(0) if x.numel() else None

    g = opt(f)
    return [g(torch.randn(n, 2)) for n in (3, 4, 1, 0, 5, 1, 6)]


@case("whole", max_graphs=3)
def branch_on_a_size(opt):
    """A comparison on a size guards a range and not one value."""

    def f(x):
        return x * 2 if x.shape[0] > 5 else x - 1

    g = opt(f)
    return [g(torch.randn(n)) for n in (3, 4, 5, 6, 9, 2, 12, 5)]


@case("whole", max_graphs=3)
def padding_to_a_multiple(opt):
    """A remainder of a size decides a branch and an amount of padding."""

    def f(x):
        if extra := x.size(0) % 4:
            x = F.pad(x, (0, 4 - extra))
        return x.view(-1, 4).sum(1)

    g = opt(f)
    return [g(torch.randn(n)) for n in (6, 7, 8, 9, 12, 14, 16, 11)]


@case("whole", max_graphs=2)
def size_arithmetic(opt):
    """Expressions of a size feed view, arange, slices and division."""

    def f(x):
        n = x.shape[0]
        return x.view(n * 2, -1)[n - 1 :], torch.arange(1, 2 * n + 1) / n, x[: n // 2], x[-1] * (-n // 3)

    g = opt(f)
    return [g(torch.randn(n, 4)) for n in (4, 6, 5, 9, 7, 12)]


@case("whole", max_graphs=2)
def sizes_escape_as_plain_numbers(opt):
    """Sizes that are returned or stored are real ints, floats, bools and torch.Size."""

    def f(x, info):
        y = torch.cat([x, x])
        info["rows"] = len(y)
        return y, y.shape, y.numel() + 1, x.size(0) / 2, x.size(0) > 4

    g, info = opt(f), {"rows": 0}
    return [(g(torch.randn(n, 2), info), info["rows"]) for n in (3, 4, 7, 2, 9)]


@case("whole")
def sizes_equal_by_coincidence(opt):
    """Two sizes that were equal when traced are not assumed equal later."""

    def f(a, b):
        return a[:, None] * b, a.shape == b.shape, a.size(0) - b.size(0)

    g = opt(f)
    return [g(torch.randn(n), torch.randn(m)) for n, m in [(2, 2), (3, 3), (4, 4), (3, 5), (5, 3), (6, 6)]]


@case("whole")
def slice_clamps_to_the_size(opt):
    """The length of a slice is right on both sides of its bound."""

    def f(x):
        head = x[:4]
        return head / head.shape[0], x[4:].shape

    g = opt(f)
    return [g(torch.randn(n)) for n in (6, 7, 3, 4, 2, 5, 9)]


@case("whole")
def loop_over_a_size(opt):
    """A loop unrolled for one size is not reused for another."""

    def f(x):
        return [x[i] * i for i in range(x.shape[0])], x.split(2)

    g = opt(f)
    return [g(torch.randn(n)) for n in (2, 3, 4, 5, 3)]


@case("whole", max_graphs=2)
def int_argument_changes(opt):
    """A step number is not compiled in once it has been seen to change."""
    g, x = opt(lambda x, step: (x * step + step // 3, step + 1)), torch.randn(3)
    return [g(x, step) for step in range(2, 14)]


@case("whole", max_graphs=2)
def float_argument_changes(opt):
    """A decaying rate is not compiled in, and keeps double precision."""
    g, x = opt(lambda x, rate: x * (1 - rate) + rate), torch.randn(3, dtype=torch.float64) * 1e3
    return [g(x, 0.9**step) for step in range(1, 13)]


@case("whole", max_graphs=3)
def growing_kv_cache(opt):
    """Decoding with a cache that grows by one position on each call."""

    def step(token, cache):
        position = cache["keys"].shape[1]
        cache["keys"] = keys = torch.cat([cache["keys"], token + position], dim=1)
        return F.scaled_dot_product_attention(token, keys, keys)

    g, cache = opt(step), {"keys": torch.randn(2, 2, 4)}
    return [[g(torch.randn(2, 1, 4), cache) for _ in range(10)], cache]


@case("partial", max_graphs=4, min_ops=7)
def general_graph_meets_invalid_sizes(opt):
    """After sizes are generalized, a broadcast still works and a mismatch still raises."""
    g = opt(lambda a, b: (a + b).view(2, -1))
    return [
        outcome(g, torch.randn(n), torch.randn(m))
        for n, m in [(4, 4), (6, 6), (8, 1), (4, 6), (5, 5), (8, 8)]
    ]


@case("whole", max_graphs=2)
def lengths_change_under_inference_mode(opt):
    g = opt(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.LayerNorm(4)).eval())
    with torch.inference_mode():
        return [g(torch.randn(1, length, 4)) for length in range(3, 12)]


@case("whole", max_graphs=2)
def lengths_change_through_a_gru_and_pooling(opt):
    gru, pool = nn.GRU(4, 4, batch_first=True), nn.MaxPool1d(2)
    g = opt(lambda x: pool(gru(x)[0].mT).mean(-1))
    with torch.no_grad():
        return [g(torch.randn(2, length, 4)) for length in range(4, 14)]
