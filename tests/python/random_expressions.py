"""Random expressions over tensors of random shapes, strides and dtypes, for the fused kernels.

python random_expressions.py 0 5000      checks that range of seeds, and prints how many kernels ran
python random_expressions.py 0 500 cuda
"""

import math
import random
import sys
import warnings

import torch
import torch.nn.functional as F

import torchtrace
from torchtrace import _C

SHAPES = [
    (), (1,), (7,), (16,), (1000,), (2051,), (3, 5), (4, 64), (33, 130), (5, 1100), (2, 9001), (70001,),
    (2, 3, 4), (6, 1, 17), (4, 16, 32), (3, 40, 600), (2, 4, 3, 5), (2, 8, 6, 6), (0, 3),
    (300, 96), (2, 20, 1056),
]  # fmt: skip
DTYPES = [
    [torch.float32] * 5 + [torch.float64, torch.int64, torch.bool, torch.int32],
    [torch.float32] * 5 + [torch.float64, torch.int64, torch.bool, torch.int32],
    [torch.bfloat16] * 6 + [torch.float32, torch.float16, torch.bool],
    [torch.float16] * 6 + [torch.float32, torch.int32],
    [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32],
]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 1e30, -1e30, 1e-30, 100.0, -100.0]

# These give eager's very bits, so any number of them can follow one another.
# `a`, `b` and `c` are tensors, `n` is a number, and `d` a dimension of `a`.
EXACT = """
-a; a.abs(); a.relu(); a.floor(); a.ceil(); a.round(); a.trunc(); a.sign(); a.square(); a ** 3; a.reciprocal()
a + b; a - b; a * b; a / b; a + n; n - a; a * n; a / n; n / a; a * scale; a + scale; a.clamp(min=scale)
torch.maximum(a, b) + 0; torch.minimum(a, b) + 0; a.clamp(-1, 2); a.clamp(max=n); F.hardtanh(a)
F.leaky_relu(a, 0.5)
a < b; a >= b; a == b; a != n; a > n; a <= scale; a.isnan(); ~a; a & b; a | b; a ^ b
a.logical_not(); a.logical_and(b); a.logical_or(b); a.logical_xor(b); F.threshold(a, 0.5, 2)
torch.where(a > 0, b, c); torch.where(a > b, a, n); a.masked_fill(b > 0, n); a.masked_fill(b > 0, scale)
a.float(); a.double(); a.bool(); a.clamp(-9, 9).nan_to_num().long(); a.clone(); a.contiguous()
torch.zeros_like(a); torch.full_like(a, n); a.new_ones(a.shape[-1:])
a.transpose(0, d); a.flatten(); a.unsqueeze(d); a.select(d, 0); a[..., 1:]; a[..., ::2]; a.chunk(2, d)[-1]
a.expand(2, *a.shape); a.reshape(b.shape); a.flip(d); a.detach()
torch.cat([a, b], d); torch.stack([a, b], d); F.pad(a, (1, 2), value=n); F.pad(a, (0, 1, 2, 0))
a.amax(d, True) + 0; a.amin(-1) + 0; a.max() + 0; a.max(-1, True).values + 0; a.min(-1).indices; a.any(-1)
a.all()
(a > 0).sum(d); (a > b).sum(); a.long().sum(-1, True); a.cumsum(d)
(a * 1).add_(b); (a + 0).relu_(); a.clone().copy_(b); a.clone().zero_(); a.add_(1); a.mul_(b); a.fill_(n)
a.bfloat16(); a.half(); a.long().int(); a.long().byte(); a.long().short(); a.clamp(0, 9).nan_to_num().byte()
a[..., 1:].add_(b[..., :-1]); a[1:].copy_(b[1:] * 2); a[..., ::2].zero_(); a[0].mul_(n)
a.masked_fill_(b > 0, n)
a.__setitem__(slice(1, None), a[1:].sub_(b[:-1])) or a; a.mT.add_(1); a[:-1].copy_(a[1:].clone()); a.copy_(b)
a.add_(a.roll(1, d)); a.sub_(a.amax(-1, True) + 0); a.roll(2, d); a.roll((1, -1), (0, -1)); a.roll(-3)
a.repeat(2, *[1] * a.dim()); a.repeat(*[2] * a.dim()); a.tril(); a.triu(1)
a + torch.arange(a.shape[-1], device=a.device)
a.index_select(d, torch.arange(a.shape[d], device=a.device).flip(0)); a.gather(d, (b > 0).long())
F.embedding((b > 0).int(), a)
a.index_add_(0, torch.tensor([0], device=a.device), b[:1].clone()); a * a.shape[d]; a[..., : a.shape[-1] // 2]
"""

# These may round otherwise, and a later step could magnify that. So nothing uses their results.
ROUNDED = """
a.exp(); a.exp2(); a.expm1(); a.log(); a.log2(); a.log10(); a.log1p(); a.sqrt(); a.rsqrt(); a.sin(); a.cos()
a.tan()
a.tanh(); a.atan(); a.erf(); a.sigmoid(); a.atan2(b); a ** 1.5; a ** -2; a ** 0.5; 2 ** a; a.abs() ** b
F.silu(a); F.gelu(a); F.gelu(a, approximate="tanh"); F.mish(a); F.elu(a, 0.5); F.selu(a); F.softplus(a, 2)
F.hardswish(a); F.hardsigmoid(a); a.add(b, alpha=2); a.sub(b, alpha=0.5); a.addcmul(b, c, value=2)
a.lerp(b, 0.75)
"""

# Likewise. On a GPU they add in another order than eager's, and test_cuda.py holds them against float64.
SUMMED = """
a.sum(); a.sum(d); a.sum(-1, True); a.mean(); a.mean(-1); a.mean((-1, -2), True); a.var(-1)
a.std(d, True, True)
a.softmax(d); a.softmax(-1); a.log_softmax(-1); F.mse_loss(a, b); a - a.amax(-1, True)
a.sign() @ b.sign().mT
a.mean(d); a.var(d); a.log_softmax(d); a.logsumexp(d); a.norm(dim=d); F.normalize(a, dim=d)
F.layer_norm(x0, x0.shape[-1:]); F.layer_norm(x0, x0.shape[-2:], x0[0, 0].expand(x0.shape[-2:]))
F.rms_norm(a, a.shape[-1:], eps=1e-6); F.group_norm(x0, 2)
F.batch_norm(x0, *[x0[0].flatten(1).amax(1).abs()] * 4)
"""


def forms(text):
    return [form.strip() for line in text.split("\n") for form in line.split(";") if form]


def random_tensor(rng, shape, dtypes, has_special_values):
    """Broadcasts to `shape`, and may be transposed, sliced or expanded."""
    if rng.random() < 0.3:
        shape = [rng.choice([1, size]) for size in shape[rng.randint(0, len(shape)) :]]
    order = list(range(len(shape)))
    if rng.random() < 0.25:
        rng.shuffle(order)
    steps = [rng.choice([1] * 12 + [0, 2]) for _ in shape]
    padded = [shape[dim] * max(steps[dim], 1) + rng.choice([0] * 6 + [3]) for dim in order]
    dtype = rng.choice(dtypes)
    memory = torch.randn(math.prod(padded) + 5, dtype=torch.float64) * 2
    if has_special_values and dtype.is_floating_point:
        for _ in range(rng.randint(0, 6)):
            memory[int(rng.random() * len(memory))] = rng.choice(SPECIAL)
    strides = torch.empty(padded, device="meta").stride()
    strides = [strides[order.index(dim)] * steps[dim] for dim in range(len(shape))]
    return (memory > 0 if dtype == torch.bool else memory.to(dtype)).as_strided(
        shape, strides, rng.randint(0, 5)
    )


def copy_of(value, device="cpu"):
    if not isinstance(value, torch.Tensor):
        return value
    memory = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().clone()).to(device)
    return memory.as_strided(value.shape, value.stride(), value.storage_offset())


def random_arguments(seed, growth=0):
    """With another growth, the same but for the sizes."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [size + growth * (dim + 1) * (size > 1) for dim, size in enumerate(rng.choice(SHAPES))]
    traits = rng.choice(DTYPES), rng.random() < 0.3
    tensors = {f"x{i}": random_tensor(rng, shape, *traits) for i in range(3)}
    return {**tensors, "scale": rng.choice([0.5, -1.25, 3])}


def random_program(seed, device="cpu"):
    """Returns its lines, the names of its results, and its arguments by name."""
    rng, arguments = random.Random(-seed), random_arguments(seed)
    usable = ["x0", "x1", "x2"]
    values = {"torch": torch, "F": F, **{name: copy_of(value) for name, value in arguments.items()}}
    lines, rounded = [], []
    for _ in range(rng.randint(2, 25)):
        is_exact = rng.random() < 0.8
        a, b, c = (rng.choice(usable[-3:] if rng.random() < 0.6 else usable) for _ in range(3))
        dim = rng.randrange(max(values[a].dim(), 1))
        form = rng.choice(forms(EXACT if is_exact else ROUNDED + SUMMED * (device == "cpu")))
        name = f"v{len(lines)}"
        line = (
            f"{name} = (lambda a, b, c, n, d: {form})({a}, {b}, {c}, {rng.choice([2, -1, 0.25, 0])}, {dim})"
        )
        shares_memory = values[a].untyped_storage()._cdata == values[b].untyped_storage()._cdata
        if device != "cpu" and shares_memory and "_(b" in form:
            continue  # eager's own threads would race
        if is_valid(line, values):
            lines.append(line)
            (usable if is_exact else rounded).append(name)
    return lines, [usable[-1], *rng.choices(usable, k=rng.randint(0, 2)), *rounded], arguments


def is_valid(line, values):
    try:
        exec(line, values)
    except (RuntimeError, IndexError, ValueError, TypeError, Warning):
        return False
    return values[line.split()[0]].numel() < 300_000


def traits(tensors, inputs):
    """All but the values, including which of them share memory."""
    storages = [tensor.untyped_storage()._cdata for tensor in (*inputs, *tensors)]
    return [
        (t.dtype, t.shape, t.stride(), t.storage_offset(), t._is_view(), t._version, storages.index(storage))
        for t, storage in zip(tensors, storages[len(inputs) :], strict=True)
    ]


def observe(program, arguments, device):
    inputs = [copy_of(value, device) for value in arguments.values()]
    try:
        outputs = program(*inputs)
    except (RuntimeError, IndexError, ValueError, Warning) as error:
        return (), (), (type(error), str(error))
    return outputs, inputs[:3], (traits(outputs, inputs[:3]), [tensor._version for tensor in inputs[:3]])


def assert_like_eager(actual, expected, program, arguments):
    for place, (ours, eagers) in enumerate(zip(actual, expected, strict=True)):
        try:
            torch.testing.assert_close(ours, eagers, equal_nan=True)
        except AssertionError:
            threads = torch.get_num_threads()
            if ours.dtype not in (torch.float16, torch.bfloat16) or ours.dim() > 0 or not ours.is_cpu:
                raise
            torch.set_num_threads(1)  # or eager rounds each thread's part of a sum to the half type
            serial = observe(program, arguments, "cpu")[0]
            torch.set_num_threads(threads)
            torch.testing.assert_close(ours, serial[place], equal_nan=True)


def compiled(lines, results, arguments):
    """Returns the program's source, and itself."""
    body = "".join(f"    {line}\n" for line in lines)
    source = f"def program({', '.join(arguments)}):\n{body}    return {', '.join(results)},"
    scope = {"torch": torch, "F": F}
    exec(source, scope)
    return source, scope["program"]


def check(seed, device="cpu"):
    """Returns how many kernels ran. Every other program has symbols, and is run at other sizes too."""
    lines, results, arguments = random_program(seed, device)
    source, program = compiled(lines, results, arguments)
    is_symbolic = seed % 2 == 1
    optimized = torchtrace.optimize(dynamic=is_symbolic)(program)
    for given in [arguments, *(random_arguments(seed, growth) for growth in (1, 6) if is_symbolic)]:
        if device != "cpu" and not observe(program, given, "cpu")[0]:
            continue  # a bad index would take the device down
        expected, expected_inputs, expected_traits = observe(program, given, device)
        for _ in range(1 if device == "cpu" else 4):  # the last two may be replays
            actual, actual_inputs, actual_traits = observe(optimized, given, device)
        try:
            assert actual_traits == expected_traits, f"{actual_traits} is not {expected_traits}"
            assert_like_eager(actual, expected, program, given)
            torch.testing.assert_close(actual_inputs, expected_inputs, rtol=0, atol=0, equal_nan=True)
        except AssertionError as error:
            layouts = {name: _C._describe(value) for name, value in given.items()}
            raise AssertionError(f"seed {seed}: {error}\n{source}\n{layouts}") from None
    return sum(stub.kernels_run or 0 for stub in torchtrace.stubs(optimized))


def check_all(seeds, device="cpu"):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return sum(check(seed, device) for seed in seeds)


if __name__ == "__main__":
    print(check_all(range(int(sys.argv[1]), int(sys.argv[2])), *sys.argv[3:]))
