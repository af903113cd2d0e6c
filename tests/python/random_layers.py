"""Random convolutions, pools, attention and packed products, held against float64.

python random_layers.py FIRST LAST   prints how many of those seeds' calls ran on a kernel of ours
"""

import math
import random
import sys

import torch
import torch.nn.functional as F
from torch import nn

import torchtrace

OWN_KERNELS = ("convolution", "max_pool", "attention", "packed product")


def convolution(choose):
    rank = choose.choice([1, 2, 2, 2])
    groups, inputs, outputs = choose.choice(
        [
            (1, choose.randint(1, 70), choose.randint(12, 50)),
            (2, choose.randint(1, 9), 33),
            (choose.randint(30, 70), 1, 1),
        ]
    )
    window = [choose.choice([1, 2, 3, 3, 5]) for _ in range(rank)]
    stride = [choose.choice([1, 1, 1, 2, 2, 3]) if outputs > 1 else 1 for _ in range(rank)]
    dilation = [choose.choice([1, 1, 1, 2]) for _ in range(rank)]
    padding = [choose.choice([0, side // 2, side // 2, 3]) for side in window]
    sides = [choose.randint(9, 40 if rank == 2 else 700) for _ in range(rank)]
    tensors = [
        torch.randn(choose.randint(1, 3), groups * inputs, *sides),
        torch.randn(groups * outputs, inputs, *window),
    ]
    tensors += [torch.randn(groups * outputs)] * choose.randint(0, 1)
    convolve = F.conv2d if rank == 2 else F.conv1d
    return lambda x, weight, bias=None: convolve(x, weight, bias, stride, padding, dilation, groups), tensors


def max_pool(choose):
    window = [choose.randint(1, 4), choose.randint(1, 4)]
    stride = choose.choice([None, 1, 2, (1, 3)])
    padding = [choose.randint(0, side // 2) for side in window]
    dilation, rounds_up = choose.randint(1, 2), choose.random() < 0.5
    x = torch.randn(*[2] * choose.randint(0, 1), 3, choose.randint(8, 30), choose.randint(8, 50))
    return lambda t: F.max_pool2d(t, window, stride, padding, dilation, rounds_up), [x]


def attention(choose):
    dtype = choose.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    batch, key_heads, sharing = choose.randint(1, 2), choose.randint(1, 3), choose.choice([1, 1, 2])
    queries = choose.choice([1, 2, 5, 17, choose.randint(4, 140)])
    keys, width = choose.choice([queries, choose.randint(1, 300)]), choose.choice([16, 24, 32, 64, 80])

    def heads(count, length):
        if choose.random() < 0.5:
            return torch.randn(batch, length, count, width).to(dtype).transpose(1, 2)
        return torch.randn(batch, count, length + 3, width).to(dtype)[:, :, :length]

    tensors = [heads(key_heads * sharing, queries), heads(key_heads, keys), heads(key_heads, keys)]
    shape = choose.choice(
        [None, None, (queries, keys), (batch, 1, 1, keys), (batch, key_heads * sharing, queries, keys)]
    )
    if shape:
        mask = torch.rand(shape) < choose.choice([0.02, 0.8])  # the first hides whole rows
        tensors.append(
            mask if choose.random() < 0.5 else torch.randn(shape).to(dtype).masked_fill(~mask, -math.inf)
        )
    options = {
        "is_causal": not shape and choose.random() < 0.5,
        "scale": choose.choice([None, 0.3]),
        "enable_gqa": sharing > 1,
    }
    return lambda *given: F.scaled_dot_product_attention(*given, **options), tensors


def product(choose):
    rows, depth, columns = choose.randint(16, 200), choose.randint(32, 900), choose.randint(64, 200)
    x, bias = torch.randn(rows, depth + 2)[:, 2:], torch.randn(columns)
    if choose.random() < 0.5:
        return F.linear, [x, nn.Parameter(torch.randn(columns, depth)), bias]
    return torch.mm, [x, nn.Parameter(torch.randn(depth, columns))]


@torch.no_grad()
def check(seed):
    """Whether a kernel of ours ran."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    make = [convolution, convolution, max_pool, attention, attention, product][seed % 6]
    function, tensors = make(choose)
    if choose.random() < 0.3:
        spoilt = choose.choice(tensors[:3] if make is attention else tensors[:1])
        spoilt[tuple(choose.randrange(size) for size in spoilt.shape)] = choose.choice(
            [math.nan, math.inf, -math.inf]
        )
    torchtrace.reset()
    optimized = torchtrace.optimize(options={"freezing": True})(lambda *given: function(*given))
    with torch.profiler.profile() as profile:
        ours = optimized(*tensors)
    eager = function(*tensors)
    exact = function(*(each.double() if each.is_floating_point() else each for each in tensors))

    assert (ours.shape, ours.stride(), ours.dtype) == (eager.shape, eager.stride(), eager.dtype), seed
    is_finite = eager.isfinite()
    assert torch.equal(ours.isfinite(), is_finite), seed
    torch.testing.assert_close(ours[~is_finite], eager[~is_finite], equal_nan=True)
    our_error, eagers_error = ((each - exact)[is_finite & exact.isfinite()].norm() for each in (ours, eager))
    assert our_error <= 4 * eagers_error, f"seed {seed}: {our_error} against eager's {eagers_error}"
    return any(event.name in OWN_KERNELS for event in profile.events())


def strided_product(choose):
    def matrix(*shape):
        wider = torch.randn(shape[0] + 1, shape[1] + 3)[1:, 3:]
        return choose.choice([torch.randn(shape), torch.randn(shape[::-1]).t(), wider])

    rows, depth, columns = (choose.choice([choose.randint(1, 40), choose.randint(40, 600)]) for _ in range(3))
    return torch.addmm, [torch.randn(columns), matrix(rows, depth), matrix(depth, columns)]


def embedding(choose):
    rows, padding = choose.randint(2, 300), choose.choice([None, 1])
    indices = torch.randint(rows, (choose.randint(1, 40), 9)).t()[:, :: choose.randint(1, 2)]
    return lambda *given: F.embedding(*given, padding), [indices, torch.randn(rows, choose.randint(1, 70))]


def check_gradients(seed):
    """Whether a kernel of ours computed one."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    function, tensors = [attention, attention, strided_product, embedding][seed % 4](choose)
    trained = [i for i, each in enumerate(tensors[:3]) if each.is_floating_point()]
    trained = choose.sample(trained, choose.choice([1, len(trained), len(trained)]))
    tangent = torch.randn_like(function(*tensors))

    def gradients(forward, tangent, *given):
        return torch.autograd.grad(forward(*given), [given[i] for i in trained], tangent)

    def operands(convert):
        given = [convert(each) if each.is_floating_point() else each for each in tensors]
        return convert(tangent), *(each.requires_grad_(i in trained) for i, each in enumerate(given))

    torchtrace.reset()
    optimize = torchtrace.optimize(nopython=True)
    with torch.profiler.profile() as profile:
        if choose.random() < 0.5:
            ours = optimize(gradients)(function, *operands(torch.detach))
        else:
            ours = gradients(optimize(lambda *given: function(*given)), *operands(torch.detach))
    eager, exact = (gradients(function, *operands(each)) for each in (torch.detach, torch.Tensor.double))
    for got, want, true in zip(ours, eager, exact, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), seed
        # The second term is for a gradient that is truly zero, as a query's is with one key.
        assert (got - true).norm() <= 4 * (want - true).norm() + 1e-6 * tangent.norm(), seed
    return any(
        event.name in ("product", "attention backward", "embedding backward") for event in profile.events()
    )


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]), int(sys.argv[2]))
    print(sum(map(check, seeds)) + sum(map(check_gradients, seeds)))
