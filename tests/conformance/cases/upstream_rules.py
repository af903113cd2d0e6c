"""Behaviour of PyTorch and Python that a capture has to keep, though it is easy to assume otherwise."""

import abc
import collections
import heapq
import itertools
import math
import types
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from harness import case, outcome
from torch import nn


@case("any")
def encoder_zeroes_padded_positions(opt):
    """In evaluation without gradients, the rows that a padding mask hides come out as zeros."""
    warnings.simplefilter("ignore")
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    padding = torch.tensor([[False, False, False, False], [False, False, True, True]])
    with torch.no_grad():
        return opt(encoder)(torch.randn(2, 4, 8), src_key_padding_mask=padding).mean(1)


@case("any")
def always_called_hook_runs_when_forward_raises(opt):
    """A forward hook with always_call runs even though the module raised."""

    class NeedsMatrix(nn.Module):
        def forward(self, x):
            if x.dim() != 2:
                raise ValueError("not a matrix")
            return x

    layer, events = NeedsMatrix(), []
    layer.register_forward_pre_hook(lambda *_: events.append("enter"))
    layer.register_forward_hook(lambda *_: events.append("leave"), always_call=True)

    def f(x):
        try:
            return layer(x)
        except ValueError:
            return x + 1

    return opt(f)(torch.ones(3)), events


@case("any")
def attention_function_replaced_under_a_stock_module(opt):
    """A module uses whichever attention function is installed at the time of the call."""
    layer, x = nn.MultiheadAttention(8, 2), torch.randn(3, 1, 8)
    g = opt(lambda t: layer(t, t, t, need_weights=False)[0])
    stock = F.scaled_dot_product_attention
    seen = [g(x)]
    with mock.patch.object(F, "scaled_dot_product_attention", lambda *a, **k: stock(*a, **k) * 2):
        seen.append(g(x))
    return [*seen, g(x)]


@case("any")
def patch_reaches_a_function_optimized_after_it(opt):
    """What one function did before a patch has no bearing on another that first runs under it."""
    x = torch.randn(5)
    before = opt(lambda t: F.relu(t) + 1)(x)
    with mock.patch.object(torch, "relu", torch.tanh):
        return before, opt(lambda t: F.relu(t) * 2)(x)


@case("any")
def counting_wrapper_under_a_stock_module(opt):
    """A wrapper that counts projections sees each of them, on every call."""
    layer, x, calls, stock = nn.MultiheadAttention(8, 2), torch.randn(3, 1, 8), [], F.linear

    def counting(*args):
        calls.append(args[1].numel())
        return stock(*args)

    with mock.patch.object(F, "linear", counting):
        g = opt(lambda t: layer(t, t, t)[0])
        for _ in range(4):
            g(x)
    return calls


@case("any")
def attention_maps_recorded_by_a_wrapper(opt):
    """What a wrapper around softmax keeps can be read afterwards."""
    layer, maps, stock = nn.MultiheadAttention(8, 2), [], F.softmax

    def recording(*args, **kwargs):
        maps.append(stock(*args, **kwargs))
        return maps[-1]

    with mock.patch.object(F, "softmax", recording), torch.no_grad():
        opt(lambda t: layer(t, t, t)[0])(torch.randn(3, 1, 8))
    return [outcome(each.sum) for each in maps]


@case("any")
def subclass_binds_an_operator_to_another_tensor_method(opt):
    """With `*` bound to matmul in the class, `*` multiplies matrices, for intermediate results too."""

    class Matrix(torch.Tensor):
        __mul__ = torch.Tensor.matmul

    return opt(lambda m: (m + 1) * m)(torch.randn(3, 3).as_subclass(Matrix)).as_subclass(torch.Tensor)


@case("any")
def division_operator_rebound_to_another_tensor_method(opt):
    """`/` follows the method that the tensor class has at the time of the call."""
    g, x = opt(lambda t: t / 2 + 1), torch.arange(3.0)
    before = g(x)
    with mock.patch.object(torch.Tensor, "__truediv__", torch.Tensor.floor_divide):
        return before, g(x)


@case("any")
def method_replaced_under_a_reflected_operator(opt):
    """`1 / x` goes through the tensor's reciprocal method, whichever that is."""
    g, x = opt(lambda t: 1 / t), torch.arange(3.0)
    before = g(x)
    with mock.patch.object(torch.Tensor, "reciprocal", lambda t: torch.reciprocal(t + 0.5)):
        return before, g(x)


@case("any")
def instance_method_that_wraps_the_class_method(opt):
    """A wrapper stored on one tensor runs once for each call."""
    x = torch.arange(4.0)
    x.nonzero = lambda: torch.Tensor.nonzero(x) * 2
    return opt(lambda t: t.nonzero() + 1)(x)


@case("whole")
def module_object_given_another_class(opt):
    """A property of a module's new class hides the module's own variable."""

    class Live(types.ModuleType):
        gain = property(lambda self: 10)

    settings = types.ModuleType("settings")
    settings.gain = 2
    # Python 3.14's own inline cache for `settings.gain` misses the property.
    g, x = opt(lambda t: t * getattr(settings, "gain")), torch.ones(3)  # noqa: B009
    seen = [g(x), g(x)]
    settings.__class__ = Live
    return [*seen, g(x)]


@case("any")
def subclass_hook_turns_down_a_real_subclass(opt):
    """The hook of an abstract class is asked before inheritance is."""

    class Scaler(abc.ABC):  # noqa: B024
        @classmethod
        def __subclasshook__(cls, other):
            return hasattr(other, "scale")

    class Unfinished(Scaler):
        pass

    return opt(lambda x, stage: x * 2 if isinstance(stage, Scaler) else x + 5)(torch.ones(2), Unfinished())


@case("any")
def nan_is_found_in_a_tuple_only_by_identity(opt):
    """Another NaN with the same bits is not the one in the tuple."""
    missing = (None, math.nan)
    g = opt(lambda x, value: x * 2 if value in missing else x + 5)
    return g(torch.ones(2), math.nan), g(torch.ones(2), float("nan"))


@case("any")
def sorting_records_with_a_nan_score(opt):
    """Scores that can't all be ordered end up where the built-in sort leaves them."""
    scores = (3.0, math.nan, 1.0, 2.0, 0.5)
    records = [(score, types.SimpleNamespace(shift=shift)) for shift, score in enumerate(scores)]
    return opt(lambda x: x + sorted(records)[0][1].shift)(torch.ones(2))


@case("any")
def smallest_loss_beside_a_nan(opt):
    """Asking for the one smallest value gives what min() does."""
    return opt(lambda x, losses: x * heapq.nsmallest(1, losses)[0])(torch.ones(2), [3.0, math.nan, 1.0, 0.5])


@case("any")
def ordered_dict_reads_through_an_overridden_getitem(opt):
    """Copying a dict subclass into an OrderedDict gives the values that subscripting it does."""

    class Percent(dict):
        def __getitem__(self, key):
            return super().__getitem__(key) / 100

    return opt(lambda x, rates: x * collections.OrderedDict(rates)["keep"])(torch.ones(2), Percent(keep=80))


@case("any")
def map_goes_on_when_its_source_is_refilled(opt):
    """A map has no end of its own: it asks its source again each time."""

    class Inbox:
        def __init__(self):
            self.items = []

        def __iter__(self):
            return self

        def __next__(self):
            if not self.items:
                raise StopIteration
            return self.items.pop()

    def f(x):
        inbox, results = Inbox(), []
        doubled = map(lambda t: t * 2, inbox)
        for step in range(2):
            inbox.items.append(x + step)
            results.extend(doubled)
        return results

    return opt(f)(torch.ones(2))


@case("any")
def cycle_takes_its_iterator_when_it_is_made(opt):
    """Rebinding what a source iterates over doesn't reach a cycle that already exists."""

    class Schedule:
        def __init__(self, rates):
            self.rates = rates

        def __iter__(self):
            return iter(self.rates)

    def f(x):
        schedule = Schedule([1, 2])
        rates = itertools.cycle(schedule)
        schedule.rates = [7, 8]
        return x * next(rates)

    return opt(f)(torch.ones(2))


@case("any")
def pointwise_kernel_replaced_through_the_library(opt):
    """A CPU kernel that the program has registered for a built-in operator is the one that runs."""
    warnings.simplefilter("ignore")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sigmoid", lambda t: (t / 6 + 0.5).clamp(0, 1), "CPU")
        return opt(lambda t: torch.sigmoid(t) * t)(torch.randn(5))


@case("any")
def matrix_product_kernel_replaced_through_the_library(opt):
    """The same for a product whose result is only an intermediate."""
    warnings.simplefilter("ignore")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm", lambda a, b: (a.round().unsqueeze(2) * b.round()).sum(1), "CPU")
        return opt(lambda t: (t @ t + 1).relu() @ t * 2)(torch.randn(4, 4))


@case("any")
def replaced_kernel_keeps_a_large_argument(opt):
    """A tensor that a registered kernel holds on to stays readable after the call."""
    warnings.simplefilter("ignore")
    kept = []

    def flip(t, dims):
        kept.append(t)
        return t.index_select(0, torch.arange(len(t) - 1, -1, -1))

    g, x = opt(lambda t: (t * 2 + 1).flip(0) * 3 + 1), torch.ones(12_000_000)
    g(x)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("flip", flip, "CPU")
        g(x)
    return kept[0].max(), len(kept)


@case("any")
def dropout_on_all_but_the_first_unique_value(opt):
    """Dropout applies to a tensor whose length depends on data."""
    return opt(lambda labels: F.dropout(labels.unique()[1:], 0.5))(torch.arange(20.0))


@case("any")
def broadcast_against_a_length_that_depends_on_data(opt):
    """One weight is spread over as many values as there turn out to be."""

    def f(x, weight):
        _, weights = torch.broadcast_tensors(x.unique(), weight)
        return weights.sum()

    return opt(f)(torch.arange(5.0), torch.ones(1))


@case("any")
def unbind_overload_on_a_length_that_depends_on_data(opt):
    """There is one piece for each value, however the operator is spelled."""
    return opt(lambda x: list(torch.ops.aten.unbind.int(x.unique())))(torch.arange(3.0))


@case("any")
def squeeze_overload_on_a_length_that_depends_on_data(opt):
    """The rank after squeezing follows from how many elements the mask chose."""

    def f(x, mask):
        chosen = torch.ops.aten.squeeze.default(x[mask])
        return chosen * 2 if chosen.dim() == 0 else chosen

    return opt(f)(torch.arange(3.0), torch.tensor([False, True, False]))


@case("any")
def composite_operator_in_python_runs_once_a_call(opt):
    """The body of a user's operator runs as often as the operator is called."""
    calls = []

    def scale_by_count(t):
        calls.append(None)
        return t * len(calls)

    with torch.library._scoped_library("upstream_rules", "FRAGMENT") as library:
        library.define("scale_by_count(Tensor x) -> Tensor")
        library.impl("scale_by_count", scale_by_count, "CompositeImplicitAutograd")
        g = opt(lambda t: torch.ops.upstream_rules.scale_by_count(t) + 1)
        return [g(torch.ones(2)) for _ in range(2)]


@case("any")
def factorisation_used_only_as_a_check(opt):
    """With check_errors, a failed factorisation raises even if nobody uses the factor."""

    def f(matrix):
        try:
            torch.linalg.cholesky_ex(matrix, check_errors=True)
        except RuntimeError:
            return matrix + 2 * torch.eye(3)
        return matrix * 1

    g = opt(f)
    return g(torch.eye(3)), g(-torch.eye(3))


@case("any")
def large_integer_tensor_is_rejected_like_a_small_one(opt):
    """An activation that has no integer kernel raises, whatever the size."""
    g = opt(lambda t: F.leaky_relu(t))
    return [outcome(g, torch.arange(size) - 5) for size in (70_000, 10)]


@case("any")
def slice_from_a_quotient_with_a_negative_divisor(opt):
    """Dividing a changing size twice, the second time by a negative number, rounds down each time."""

    def f(x):
        tail = x[len(x) // 2 // -2 :]
        return tail.sum() / len(tail)

    g = opt(f)
    return [g(torch.ones(size)) for size in (8, 12, 13, 9)]


@case("whole")
def denormal_constant_after_flushing_is_switched_off(opt):
    """A tiny epsilon counts again once denormal numbers are no longer flushed."""
    g, x = opt(lambda t: torch.log(t + 1e-40)), torch.zeros(4)
    torch.set_flush_denormal(True)
    try:
        flushed = g(x)
    finally:
        torch.set_flush_denormal(False)
    return flushed, g(x)


@case("any")
def identity_of_a_result_whose_length_depends_on_data(opt):
    """Dropout returns its operand only when that is empty, and a cast to the same dtype always does."""

    def f(x):
        chosen = x[x > 2][1:]
        return F.dropout(chosen) is chosen, chosen.float() is chosen, chosen.add_(1) is chosen

    g = opt(f)
    return [g(torch.arange(8.0)), g(torch.zeros(8))]


@case("whole")
def windows_of_changing_sizes_have_eagers_strides(opt):
    """Where two strides are equal, the longer dimension of the result lies outside the shorter."""
    g = opt(lambda x: F.dropout(x.unfold(0, 8, 1).abs()))
    return [g(torch.arange(1.0, length)) for length in (12, 13, 30, 16, 11)]
