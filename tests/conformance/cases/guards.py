"""State that changes between calls must be noticed, and state that does not matter must not be."""

import math
import types
from unittest import mock

import torch
import torch.nn.functional as F
from harness import case, outcome
from torch import nn

SCALE = 2
ACTIVATION = torch.sin


@case("whole")
def global_rebound(opt):
    """A global number, then tensor, and a global function are read afresh."""
    global SCALE, ACTIVATION

    def f(x):
        return ACTIVATION(x) * SCALE

    g, x, seen = opt(f), torch.randn(3), []
    for SCALE, ACTIVATION in [
        (2, torch.sin),
        (3, torch.sin),
        (3, torch.cos),
        (x, torch.cos),
        (-x, torch.cos),
    ]:
        seen.append(g(x))
    return seen


@case("whole")
def builtin_shadowed_by_a_new_global(opt):
    """A global that appears later hides the builtin of the same name."""

    def f(x):
        return x * max(2, 5)

    g, x = opt(f), torch.randn(3)
    first = g(x)
    with mock.patch.dict(globals(), max=min):
        second = g(x)
    return [first, second, g(x)]


@case("whole")
def closure_cell_rebound(opt):
    """Closures that share code have their own cells, and a cell can be rebound."""

    def make(k):
        def f(x):
            return x * k

        def assign(value):
            nonlocal k
            k = value

        return opt(f), assign

    (a, assign), (b, _), x = make(2), make(3), torch.randn(3)
    seen = [a(x), b(x), a(x)]
    assign(7)
    return seen + [a(x), b(x)]


@case("whole")
def attribute_changed_added_and_deleted(opt):
    """Both the value and the absence of a nested attribute are guarded."""

    def f(x, config):
        return x * config.inner.scale + getattr(config, "shift", 0)

    config = types.SimpleNamespace(inner=types.SimpleNamespace(scale=2))
    g, x = opt(f), torch.randn(3)
    seen = [g(x, config)]
    config.inner.scale = 3
    seen.append(g(x, config))
    config.shift = 10
    seen.append(g(x, config))
    del config.shift
    config.inner = types.SimpleNamespace(scale=4)
    return seen + [g(x, config)]


@case("whole")
def class_attribute_changed_and_shadowed(opt):
    """A lookup follows changes in the base class, the subclass and the instance."""

    class Base:
        k = 1

    class Child(Base):
        pass

    g, x, obj = opt(lambda x, obj: x * obj.k), torch.randn(3), Child()
    seen = [g(x, obj)]
    for owner, k in [(Base, 2), (Child, 3), (obj, 4)]:
        owner.k = k
        seen.append(g(x, obj))
    return seen


@case("whole")
def method_monkeypatched(opt):
    """A method replaced on the class, then on the instance, is the one called."""

    class Op:
        def run(self, x):
            return x + 1

    g, x, op = opt(lambda x, op: op.run(x)), torch.randn(3), Op()
    seen = [g(x, op)]
    Op.run = lambda self, x: x * 2
    seen.append(g(x, op))
    op.run = lambda x: x - 5
    return seen + [g(x, op), g(x, Op())]


@case("whole")
def torch_function_monkeypatched(opt):
    """Patching torch.nn.functional reaches direct calls and the built-in layers."""
    layer = nn.ReLU()
    g, x = opt(lambda x: F.relu(x) + layer(-x)), torch.randn(4)
    first = g(x)
    with mock.patch.object(F, "relu", lambda x, inplace=False: x * 3 + 1):
        second = g(x)
    return [first, second, g(x)]


@case("whole")
def callee_code_and_defaults_swapped(opt):
    """An inlined function's __defaults__, __kwdefaults__ and __code__ can all change."""

    def callee(x, a=1, *, b=2):
        return x * a + b

    g, x = opt(lambda x: callee(x)), torch.randn(3)
    seen = [g(x)]
    callee.__defaults__ = (5,)
    seen.append(g(x))
    callee.__kwdefaults__["b"] = 9
    seen.append(g(x))
    callee.__code__ = (lambda x, a, *, b: x / a - b).__code__
    return seen + [g(x)]


@case("whole")
def dict_order_and_keys(opt):
    """Equal dicts in a different order, or with another key, iterate differently."""

    def f(d):
        return torch.cat(list(d.values())), list(d), "c" in d

    g, a, b = opt(f), torch.randn(2), torch.randn(2)
    d = {"a": a, "b": b}
    seen = [g(d), g({"b": b, "a": a})]
    d["a"] = d.pop("a")
    seen.append(g(d))
    d["c"] = a + b
    return seen + [g(d)]


@case("whole")
def sequence_length_and_type(opt):
    """The same list grows, shrinks and has an item replaced; a tuple is not a list."""

    def f(x, items):
        for item in items:
            x = x * 2 + item
        return x, items[:1]

    g, x, items = opt(f), torch.randn(2), [1]
    seen = [g(x, items)]
    items.append(x)
    seen.append(g(x, items))
    items[0] = 4
    seen += [g(x, items), g(x, tuple(items))]
    items.clear()
    return seen + [g(x, items)]


@case("whole")
def tensor_dtype_rank_and_device(opt):
    """Branches on dtype, rank and device follow the argument."""

    def f(x):
        y = x * 2 if x.is_floating_point() else x + 1
        return y.shape, y.dtype, y.device.type, None if x.is_meta else y.sum(-1)

    g, x = opt(f), torch.arange(4.0)
    return [g(t) for t in (x, x.double(), x.long(), x.view(4, 1), x.to("meta"), x)]


@case("whole")
def tensor_strides(opt):
    """contiguous() returns the input itself only when the input is contiguous."""

    def f(x):
        x.contiguous().add_(1)
        return x.is_contiguous(), x.stride()

    g = opt(f)
    inputs = [torch.zeros(3, 3), torch.zeros(3, 3).T, torch.zeros(3, 6)[:, ::2], torch.zeros(3, 3)]
    return [(g(x), x) for x in inputs]


@case("whole", max_graphs=4)
def requires_grad_and_grad_mode(opt):
    """Both the flag of the input and the ambient grad mode are guarded."""

    def f(x):
        y = x * 2
        return y + 1 if y.requires_grad else y - 1, torch.is_grad_enabled()

    g, x, seen = opt(f), torch.randn(3), []
    for needs, enabled in [(False, True), (True, True), (True, False), (False, False)] * 2:
        with torch.set_grad_enabled(enabled):
            seen.append(g(x.requires_grad_(needs)))
    return seen


@case("whole")
def ambient_autocast(opt):
    """Autocast around the call, and its dtype, change the dtypes seen inside."""

    def f(x):
        y = x @ x
        return y, torch.ones(1, dtype=y.dtype)

    g, x = opt(f), torch.eye(2)
    seen = [g(x)]
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype=dtype):
            seen.append(g(x))
    return seen + [g(x)]


@case("whole")
def default_dtype(opt):
    """The default dtype decides what factories and true division produce."""

    def f(i):
        y = i / 2 + torch.ones(2)
        return y, y.dtype

    g, i = opt(f), torch.arange(2)
    first = g(i)
    torch.set_default_dtype(torch.float64)
    try:
        second = g(i)
    finally:
        torch.set_default_dtype(torch.float32)
    return [first, second, g(i)]


@case("whole", max_graphs=3)
def train_and_eval(opt):
    """The training flag of each submodule is guarded, and earlier graphs are reused."""
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5))
    g, x, seen = opt(lambda x: model(x)), torch.randn(4, 3), []
    for switch in [model.train, model.eval, model[1].train] * 2:
        switch()
        seen.append(g(x))
    return seen


@case("whole")
def hook_added_and_removed_later(opt):
    """A forward hook registered after the first call runs until it is removed."""
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    g, x = opt(lambda x: model(x)), torch.randn(2)
    seen = [g(x)]
    handle = model[0].register_forward_hook(lambda module, args, out: out * 10)
    seen.append(g(x))
    handle.remove()
    return seen + [g(x)]


@case("whole")
def parameter_replaced(opt):
    """A new Parameter, new .data and a bias set to None are all used."""
    layer = nn.Linear(2, 2)
    g, x = opt(lambda x: layer(x)), torch.randn(2)
    seen = [g(x)]
    layer.weight = nn.Parameter(torch.eye(2))
    seen.append(g(x))
    layer.weight.data = torch.randn(2, 2)
    seen.append(g(x))
    layer.bias = None
    g(x).sum().backward()
    return seen + [g(x), layer.weight.grad]


@case("whole")
def submodule_replaced_appended_and_reconfigured(opt):
    """Surgery on a Sequential takes effect on the next call."""
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
    g, x = opt(model), torch.randn(4, 3)
    seen = [g(x)]
    model[1] = nn.LeakyReLU(0.1)
    seen.append(g(x))
    model[1].negative_slope = 0.9
    seen.append(g(x))
    model.append(nn.Linear(3, 1))
    return seen + [g(x)]


@case("whole")
def aliased_and_distinct_arguments(opt):
    """Whether two arguments are one object is guarded, whichever is seen first."""

    def f(a, b):
        a.add_(1)
        return a * b, a is b

    def h(a, b):
        b.add_(1)
        return a - 2 * b, a is b

    f, h, x, y = opt(f), opt(h), torch.zeros(2), torch.full((2,), 5.0)
    return [f(x, x), f(x, y), f(y, y), h(x, y), h(x, x), h(y, x)]


@case("whole")
def equal_scalars_of_different_types(opt):
    """1, 1.0, True and 1+0j compare equal and promote differently."""
    g, x = opt(lambda x, k: (x * k, k)), torch.tensor([True, False])
    return [g(x, k) for k in (1, 1.0, True, 1 + 0j, 1)]


@case("whole")
def negative_zero(opt):
    """0.0 and -0.0 compare equal and have different signs."""
    g, x = opt(lambda x, k: (1 / (x * k), math.copysign(1, k))), torch.ones(2)
    return [g(x, k) for k in (0.0, -0.0, 0.0)]


@case("whole", max_graphs=2)
def nan_matches_nan(opt):
    """A NaN argument, unequal to itself, does not recompile on every call."""
    g, x = opt(lambda x, k: x + k), torch.ones(2)
    return [g(x, float("nan")) for _ in range(5)] + [g(x, 1.0)]


@case("whole", max_graphs=1)
def irrelevant_changes_do_not_recompile(opt):
    """Fresh but equivalent objects, unread entries and unused arguments share one graph."""

    class Config:
        def __init__(self, step):
            self.name, self.weight, self.step = "".join(["re", "lu"]), torch.randn(2), step

    def f(x, config, table, unused):
        return getattr(torch, config.name)(x) * config.weight + table["used"]

    g = opt(f)
    unused = [None, "text", 3, [1], torch.ones(5)]
    return [g(torch.randn(2), Config(i), {"used": 1000, "other": u}, u) for i, u in enumerate(unused)]


@case("whole", max_graphs=1)
def instances_of_one_module_class_share_a_graph(opt):
    """Twelve layers of the same shape need one graph, each with its own weights."""
    g, x = opt(lambda layer, x: layer(x).relu()), torch.randn(2)
    return [g(nn.Linear(2, 2), x) for _ in range(12)]


@case("partial", max_graphs=32, min_ops=64)
def short_lived_functions_are_not_confused(opt):
    """A new function at the address of a freed one is not taken for it, however many come."""
    g, x = opt(lambda x, fn: fn(x) + 1), torch.randn(2)
    return [g(x, eval(f"lambda x: x * {i}")) for i in range(40)]


@case("partial", max_graphs=2, min_ops=2)
def deleted_global_raises(opt):
    """A global that disappears gives NameError and not the cached value."""
    global SCALE
    SCALE = 2
    g, x = opt(lambda x: x * SCALE), torch.randn(2)
    seen = [g(x)]
    del SCALE
    seen.append(outcome(g, x))
    SCALE = 5
    return seen + [g(x)]


@case("whole")
def changes_are_seen_after_many_calls_without_any(opt):
    class Slotted:
        __slots__ = ("gain",)

    class Plain:
        bias = 1

    class Other:
        bias = 7

    offset, slotted, plain, weight = 1, Slotted(), Plain(), torch.ones(2)
    slotted.gain = 2

    def helper(x, power=1, *, shift=0):
        return x**power + shift + offset

    def replacement(x, power=1, *, shift=0):
        return x**power - shift - offset

    def set_offset(value):
        nonlocal offset
        offset = value

    optimized = opt(lambda x: helper(x) * slotted.gain + plain.bias + weight.sum() / weight.numel())
    changes = [
        lambda: set_offset(5),
        lambda: setattr(slotted, "gain", 3),
        lambda: setattr(helper, "__defaults__", (2,)),
        lambda: setattr(helper, "__kwdefaults__", {"shift": 4}),
        lambda: setattr(helper, "__code__", replacement.__code__),
        lambda: setattr(Plain, "bias", 2),
        lambda: setattr(plain, "__class__", Other),
        lambda: setattr(plain, "__dict__", {"bias": 9}),
        lambda: setattr(weight, "data", torch.arange(3.0)),
        weight.requires_grad_,
    ]
    x, seen = torch.full((2,), 3.0), []
    for change in changes:
        seen += [optimized(x) for _ in range(3)]
        change()
    return seen, optimized(x)


@case("whole")
def an_argument_that_keeps_changing_may_become_a_known_object(opt):
    known = {"count": 0}

    def mark(x, table):
        table["count"] = 10
        return x + known["count"]

    optimized = opt(mark)
    tables = [*({"count": 0} for _ in range(5)), known]
    return [optimized(torch.ones(2), table) for table in tables]
