"""What held when a function was traced need not hold on a later call."""

import collections
import enum
import functools
import math
import types
from unittest import mock

import torch
import torch.nn.functional as F
from harness import case, outcome
from torch import nn


@case("whole")
def enum_text_inside_other_text(opt):
    """Each way of showing an enum member calls its own methods."""
    settings = {"language": "en"}

    class Mode(str, enum.Enum):
        TRAIN = "train"

        def __str__(self):
            return settings["language"]

        __repr__ = __str__

    def f(x, mode):
        return x + (mode == "train"), f"{mode}", "%s" % mode, "{}".format(mode), str([mode]), {mode: 1}[mode]

    g = opt(f)
    first = g(torch.ones(2), Mode.TRAIN)
    settings["language"] = "fr"
    return first, g(torch.ones(2), Mode.TRAIN)


@case("whole")
def text_of_containers_with_tensors(opt):
    """Text that is made after the graph shows all that its lists and dicts hold."""

    def f(x):
        texts = [str([x + 1, [x * 2]])]
        texts.append((texts, f"{ ({'loss': x.sum()}) }"))
        return texts[0], texts[1][1], texts[1][0] is texts

    return opt(f)(torch.ones(2))


@case("whole")
def enum_order_follows_state(opt):
    """An enum's own comparison is asked on each call, also by sorted and min, and inside tuples."""
    weights = {"A": 1, "B": 2}

    class Task(enum.Enum):
        A = 1
        B = 2

        def __lt__(self, other):
            return weights[self.name] < weights[other.name]

    g = opt(
        lambda x: (x * sorted([Task.A, Task.B])[0].value * min(Task.B, Task.A).value, (Task.A,) < (Task.B,))
    )
    first = g(torch.ones(2))
    weights["A"] = 3
    return first, g(torch.ones(2))


@case("whole")
def metaclass_text_follows_state(opt):
    """A metaclass's __repr__ is asked on each call."""

    class Titled(type):
        def __repr__(cls):
            return cls.title

    class Layer(metaclass=Titled):
        title = "first"

    g = opt(lambda x: (x + 1, repr(Layer), str(Layer)))
    first = g(torch.ones(2))
    Layer.title = "second"
    return first, g(torch.ones(2))


@case("whole")
def class_given_another_metaclass(opt):
    """A property of a class's new metaclass hides the class's own attribute."""

    class Plain(type):
        pass

    class Live(type):
        gain = property(lambda cls: 10)

    class Settings(metaclass=Plain):
        gain = 2

    g, x = opt(lambda t: t * Settings.gain), torch.ones(3)
    seen = [g(x), g(x)]
    Settings.__class__ = Live
    return [*seen, g(x)]


@case("whole")
def nan_keys_are_told_apart(opt):
    """A dict, a set and a list find a NaN by identity."""
    table, members, listed = {math.nan: 2}, {math.nan}, [math.nan]
    programs = [
        lambda x, key: x * table.get(key, 5),
        lambda x, key: x * (key in members),
        lambda x, key: x * ([key] == listed),
    ]
    keys = (math.nan, math.nan, float("nan"), float("nan"), math.nan)
    return [g(torch.ones(2), key) for g in map(opt, programs) for key in keys]


@case("any")
def finalizer_of_what_a_later_call_replaces(opt):
    """An attribute, a slot, an item or a cell lets go at once, though it held nothing when it was traced."""
    closed = []

    class Handle:
        def __del__(self):
            closed.append(None)

    class Slotted:
        __slots__ = ("handle",)

    owner, slotted, table, cell = types.SimpleNamespace(), Slotted(), {"handle": None}, None
    listed = [None]

    def f(x):
        nonlocal cell
        owner.handle = None
        x = x + len(closed)
        slotted.handle = None
        x = x * 10 + len(closed)
        table.pop("handle")
        x = x * 10 + len(closed)
        listed[0] = None
        x = x * 10 + len(closed)
        cell = None
        return x * 10 + len(closed)

    g = opt(f)
    first = g(torch.ones(2))
    owner.handle, slotted.handle, table["handle"], cell = Handle(), Handle(), Handle(), Handle()
    listed[0] = Handle()
    return first, g(torch.ones(2))


@case("whole")
def cached_function_keeps_its_order_on_later_calls(opt):
    """The order in which a cache evicts follows the calls of every run."""
    computed = []

    @functools.lru_cache(3)
    def scale(n):
        computed.append(n)
        return n * 2

    scale(1), scale(2), scale(3)
    g = opt(lambda x: x * scale(1) * scale(2) * scale(3) * scale(2) * scale(2) * scale(1))
    g(torch.ones(2)), scale(3), g(torch.ones(2))
    scale(4), scale(1), scale(2), scale(3)
    return computed


@case("whole")
def class_methods_over_common_decorators(opt):
    """classmethod still binds a cached function and a static one."""

    class Layer:
        @classmethod
        @functools.cache
        def gain(cls):
            return 3

        shift = classmethod(functools.partial(lambda *args: 4))

    return opt(lambda x: x * Layer.gain() + Layer().shift())(torch.ones(2))


@case("whole")
def method_patched_under_a_function(opt):
    """F.softmax calls the tensor's softmax method, whichever that is."""
    g, x = opt(lambda t: F.softmax(t, 0)), torch.arange(3.0)
    seen = [g(x), g(x)]
    for patch in (torch.Tensor.log_softmax, lambda t, dim: t / t.sum(dim)):
        with mock.patch.object(torch.Tensor, "softmax", patch):
            seen.append(g(x))
    return [*seen, g(x)]


@case("any")
def mock_under_a_stock_module(opt):
    """A mock that wraps what a layer's function calls counts each call once."""
    g, x = opt(nn.LayerNorm(3)), torch.arange(3.0)
    seen = [g(x)]
    with mock.patch("torch.layer_norm", wraps=torch.layer_norm) as spy:
        seen += [g(x), g(x)]
    return [*seen, g(x), spy.call_count]


@case("whole")
def patch_made_inside_the_function(opt):
    """A function that is patched for a moment is used just then."""

    def f(x):
        before, stock = F.relu(x), torch.relu
        torch.relu = torch.abs
        during = F.relu(x)
        torch.relu = stock
        return before, during, F.relu(x)

    g = opt(f)
    return g(torch.arange(-2.0, 2.0)), g(torch.arange(-2.0, 2.0))


@case("whole")
def function_imported_before_a_patch(opt):
    """A name that was bound before the patch still means the original."""
    relu, softmax = torch.relu, F.softmax
    g, x = opt(lambda t: softmax(relu(t), 0)), torch.arange(-2.0, 2.0)
    seen = [g(x)]
    with mock.patch("torch.relu", torch.abs), mock.patch.object(F, "softmax", F.log_softmax):
        seen += [g(x), opt(lambda t: softmax(relu(t), 0) + 1)(x)]
    return [*seen, g(x)]


@case("whole")
def operators_rebound_after_the_first_call(opt):
    """Unary, in-place, comparing and subscripting operators follow the class too."""

    def f(x):
        y = -x
        y += x[0]
        y @= x
        return y, y < x

    g, x = opt(f), torch.arange(4.0).view(2, 2)
    seen = [g(x)]
    patches = {
        "__neg__": "exp",
        "__iadd__": "mul_",
        "__matmul__": "mul",
        "__lt__": "gt",
        "__getitem__": "add",
    }
    for name, other in patches.items():
        with mock.patch.object(torch.Tensor, name, getattr(torch.Tensor, other)):
            seen.append(g(x))
    return [*seen, g(x)]


@case("partial", max_graphs=1, min_ops=3)
def sorting_by_a_tensor(opt):
    """A comparison that needs a tensor's data breaks the graph in the midst of a sort."""
    return opt(lambda x: sorted([(0, x.sum()), (1, x.min()), (0, x.mean())]))(torch.arange(3.0))


@case("any")
def builtins_refuse_what_they_refuse_in_eager(opt):
    """A stand-in accepts no more than its builtin."""
    programs = [
        lambda x: x * {"a": 2}.pop(key="a"),
        lambda x: x * len(dict.fromkeys(iterable="ab")),
        lambda x: x * [1, 2].index(2, 0, None),
        lambda x: x * collections.OrderedDict(a=2).pop(key="a"),
    ]
    return [outcome(opt(program), torch.ones(2)) for program in programs]
