"""Straight-line tensor code, simple calls and modules, and the first graph breaks."""

import math

import torch
import torch.nn.functional as F
from harness import case, outcome
from torch import nn


@case("whole", max_graphs=1)
def arithmetic_operators(opt):
    """Binary, reflected, unary and comparison operators keep their operand order."""

    def f(x, y):
        mask = (x > y) & ~(x == 0) | (y <= -1)
        return x - y, 2 - x, 1 / y, x // 0.5, x % 2, 2**x, -abs(y), +x, x @ y, mask, mask ^ True

    g = opt(f)
    return [g(torch.randn(3, 3), torch.randn(3, 3)) for _ in range(3)]


@case("whole", max_graphs=1)
def methods_and_structured_results(opt):
    """Methods, keyword arguments and operators that return several tensors."""

    def f(x):
        top = x.max(dim=1, keepdim=True)
        left, right = x.chunk(2, dim=-1)
        values, order = torch.sort(x.T, descending=True)
        return top, top.indices, torch.cat([right, left], 1), values, order, F.gelu(x, approximate="tanh")

    g = opt(f)
    return [g(torch.randn(3, 4)) for _ in range(2)]


@case("whole", max_graphs=1)
def indexing_reads_and_writes(opt):
    """Slices, None, Ellipsis, lists and index tensors, on both sides of an assignment."""

    def f(x, index):
        y = x.clone()
        y[0] = 1
        y[1:, ::2] += x[:-1, 1::2]
        y[index, -1] = x[0, :2]
        return y, x[..., None, -1], x[[2, 0]], x[index], x[1][2]

    g = opt(f)
    return [g(torch.randn(3, 4), torch.tensor(index)) for index in ([0, 2], [1, 0])]


@case("whole", max_graphs=1)
def inputs_are_mutated_once_per_call(opt):
    """In-place operators change the caller's tensor exactly once, on the first call too."""

    def f(x, y):
        before = x * 1
        x += 1
        x.mul_(2)
        torch.add(x, before, out=y)
        return before

    g, x, y = opt(f), torch.ones(3), torch.zeros(3)
    return [(g(x, y), x.clone(), y.clone()) for _ in range(3)]


@case("whole", max_graphs=1)
def outputs_alias_as_in_eager(opt):
    """A returned input is the input, a returned view shares its storage, a clone does not."""

    def f(x):
        y = x + 1
        return x, x.view(-1), x.clone(), y, y, y[0]

    g, seen = opt(f), []
    for _ in range(2):
        x = torch.zeros(2, 2)
        same, view, copy, y, y_again, row = g(x)
        view.add_(5)
        row.add_(7)
        seen.append([same is x, y is y_again, x, copy, y])
    return seen


@case("whole", max_graphs=1)
def overlapping_inputs(opt):
    """A write through one input is read through another that overlaps it."""

    def f(a, b):
        early = b.sum()
        a.add_(10)
        return early, b.sum()

    g, base = opt(f), torch.arange(4.0)
    return [g(base[:3], base[1:]), g(base[:3], base[1:]), base]


@case("whole", max_graphs=1)
def created_tensors_are_fresh(opt):
    """Tensors built from constants are new on every call."""

    def f(x):
        total = torch.tensor([1.0, 2.0])
        total += x
        return total, torch.zeros(2), torch.tensor(3)

    g = opt(f)
    first = g(torch.ones(2))
    for tensor in first:
        tensor.add_(100)
    return [first, g(torch.ones(2))]


@case("whole", max_graphs=1)
def constants_and_metadata(opt):
    """Python constants and tensor metadata come back with their own types."""

    def f(x):
        rows, cols = x.shape
        y = x.to(torch.float64) / math.sqrt(cols) + math.pi
        return y, None, "s", b"b", 2**70, 1j, rows * cols, y.shape, y.dtype, y.device, x.ndim, len(x)

    g = opt(f)
    return [g(torch.randn(2, 3)) for _ in range(2)]


@case("whole", max_graphs=1)
def type_promotion(opt):
    """Python scalars, 0-d tensors and mixed dtypes promote as in eager, and the trace knows it."""

    def f(i, h):
        results = [i / 2, i * 2, i * 2.0, i + True, h * 2.5, h * torch.tensor(2.5), i + h, (i > 1).sum()]
        return results, [r.dtype for r in results]

    g = opt(f)
    return [g(torch.arange(3, dtype=torch.int32), torch.randn(3).bfloat16()) for _ in range(2)]


@case("whole")
def every_kind_of_parameter(opt):
    """Positional-only, default, variadic and keyword-only parameters bind correctly."""

    def f(x, /, scale=2, *rest, shift=0.5, **named):
        for r in rest:
            x = x - r
        return x * scale + shift + named.get("x", 0)

    g, x = opt(f), torch.randn(3)
    return [g(x), g(x, 3), g(x, 3, x, 1), g(x, shift=x), g(x, x=x), g(x, scale=3), g(x)]


@case("whole", max_graphs=1)
def static_loops(opt):
    """Loops over constants unroll, with break, continue and else."""

    def f(x):
        for i in range(6):
            if i == 1:
                continue
            if i == 4:
                break
            x = x * 2 + i
        else:
            x = x * 0
        n = 3
        while n:
            n -= 1
            for row in x:
                x = x + row * 0.1
        else:
            x = -x
        return x, i, n

    g = opt(f)
    return [g(torch.randn(2, 2)) for _ in range(2)]


def affine(x, scale=2.0, *, shift=1.0):
    return x * scale + shift


@case("whole", max_graphs=1)
def calls_are_inlined(opt):
    """Global functions, local functions and lambdas all land in one graph."""

    def twice(fn, x, **kwargs):
        return fn(fn(x, **kwargs), **kwargs)

    def f(x):
        return twice(affine, x, shift=x) + twice(lambda t: t.cos(), affine(x, 3))

    g = opt(f)
    return [g(torch.randn(3)) for _ in range(2)]


@case("whole", max_graphs=1)
def nested_containers_in_and_out(opt):
    """Tensors are found in nested arguments and put back in nested results."""

    def f(batch):
        a, (b, c) = batch["first"], batch["rest"]
        return {"sum": a + b, "parts": [(b * c, 1), {"a": a}], "empty": ()}

    g = opt(f)
    return [g({"first": torch.randn(2), "rest": [torch.randn(2), torch.randn(2)]}) for _ in range(2)]


@case("whole", max_graphs=1)
def sequential_mlp(opt):
    """A module passed directly to the optimizer computes with its current weights."""
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.LayerNorm(4), nn.Linear(4, 2))
    g, x = opt(model), torch.randn(2, 3)
    first = g(x)
    with torch.no_grad():
        model[0].weight.mul_(-2)
    return [first, g(x)]


@case("whole", max_graphs=1)
def conv_and_batch_norm(opt):
    """Running statistics advance once per call."""
    model = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.MaxPool2d(2), nn.Flatten())
    g = opt(model)
    return [[g(torch.randn(2, 1, 4, 4)) for _ in range(3)], dict(model.state_dict())]


@case("whole", max_graphs=1)
def gradients_accumulate(opt):
    """Gradients reach inputs and parameters, and not through detach or no_grad."""
    layer = nn.Linear(3, 2)

    def f(x):
        with torch.no_grad():
            scale = x.abs().max()
        return (layer(x * x.detach()) / scale).square().sum(), scale

    g, x, seen = opt(f), torch.randn(2, 3, requires_grad=True), []
    for _ in range(2):
        loss, scale = g(x)
        loss.backward()
        seen.append([loss, scale, x.grad.clone(), layer.weight.grad.clone()])
    return seen


@case("partial", max_graphs=3, min_ops=26)
def data_dependent_branch(opt):
    """Each side of a branch on tensor data is compiled once and chosen on every call."""

    def f(a, b):
        x = a / (a.abs() + 1)
        if b.sum() < 0:
            b = b * -1
        return x * b

    g = opt(f)
    return [g(torch.randn(3), torch.full((3,), sign)) for sign in (1.0, -1.0, -2.0, 2.0)]


@case("partial", max_graphs=2, min_ops=6)
def print_between_operations(opt):
    """A print runs once per call and shows real values."""

    def f(x):
        y = x + 1
        print("y is", y, end=";\n")
        return y * 2

    g = opt(f)
    return [g(torch.full((2,), float(i))) for i in range(3)]


@case("partial", max_graphs=2, min_ops=3)
def code_after_a_break_is_captured(opt):
    """The only tensor work comes after the break, so a graph runs only if capture resumes."""

    def f(x, flag):
        if flag:
            return x.sin()
        return x.cos()

    g, x = opt(f), torch.randn(3)
    return [g(x, torch.tensor(flag)) for flag in (True, False, True)]


@case("whole", max_graphs=1)
def random_operators_draw_once(opt):
    """Tracing draws no random numbers, and an unused draw still advances the generator."""

    def f(x):
        torch.rand(5)
        return F.dropout(x, 0.5) + torch.randn_like(x), torch.randint(100, (2,))

    g = opt(f)
    return [(g(torch.ones(8)), torch.rand(())) for _ in range(3)]


@case("partial", max_graphs=2, min_ops=6)
def shape_mismatch_raises_eagers_error(opt):
    """An invalid operation raises eager's exception, and valid calls work before and after."""

    def f(x, y):
        return (x + 1) @ y

    g, x = opt(f), torch.randn(2, 3)
    return [outcome(g, x, torch.randn(rows, 2)) for rows in (4, 3, 4, 3)]


@case("partial", max_graphs=1, min_ops=6)
def bad_data_raises_eagers_error(opt):
    """An error that depends on tensor data comes out of a cached graph unchanged."""

    def f(x, index):
        return x.index_select(0, index) * 2

    g, x = opt(f), torch.randn(3)
    return [outcome(g, x, torch.tensor([i])) for i in (0, 7, 2)]
