"""Errors inside graphs, deferred output, signals, recursion, patched functions and library corners."""

import collections
import enum
import functools
import itertools
import logging
import math
import operator
import signal
import types
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from harness import case, opaque_call, outcome
from torch import nn

LARGE = 70_000


def interrupted(error, seconds, fn, *args):
    """How the call ends if a signal handler raises `error` after that much processor time."""

    def handler(*_):
        raise error

    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        fn(*args)
        return "returned"
    except error:
        return "raised"
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def warnings_of(fn, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outcome(fn, *args)
    return [str(each.message)[:24] for each in caught]


def logger_calling(emit):
    class Handler(logging.Handler):
        def emit(self, record):
            emit(record)

    logger = logging.Logger("stress")
    logger.addHandler(Handler())
    return logger


@case("any")
def timeout_in_the_first_call_is_raised(opt):
    """An exception from a signal handler ends the first call."""

    def f(x):
        for _ in range(30_000):
            x = F.layer_norm(F.pad(x, (0, 1)), (x.shape[0] + 1,))
        return x

    return interrupted(TimeoutError, 0.05, opt(f), torch.ones(20_000))


@case("any")
def recursion_with_a_break_reaches_the_usual_depth(opt):
    """Recursion that fits the default limit in eager fits it with a break at each level."""

    def f(x, depth):
        opaque_call()
        return x if depth == 0 else f(x, depth - 1) + 1

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return outcome(opt(f), torch.ones(2), 850)


@case("any")
def patched_attention_is_used(opt):
    """MultiheadAttention calls the scaled_dot_product_attention that is in place at the call."""
    g, x = opt(nn.MultiheadAttention(4, 2)), torch.randn(3, 1, 4)
    before = g(x, x, x, need_weights=False)[0]
    with mock.patch.object(F, "scaled_dot_product_attention", lambda query, *_, **__: query * 0):
        return [before, g(x, x, x, need_weights=False)[0]]


@case("any")
def patch_ends_with_its_block(opt):
    """A function that is first called after a patch of torch.relu has ended uses the real one."""
    x = torch.arange(-2.0, 2.0)
    with mock.patch("torch.relu", torch.abs):
        patched = opt(lambda t: F.relu(t))(x)
    return [patched, opt(lambda t: F.relu(t) + 1)(x)]


@case("any")
def finalizer_runs_when_an_attribute_lets_go(opt):
    """Code after the last reference is overwritten sees what __del__ did."""
    counts = {"open": 1}

    class Handle:
        def __del__(self):
            counts["open"] -= 1

    owner = types.SimpleNamespace(handle=Handle())

    def f(x):
        owner.handle = None
        return x + counts["open"]

    return opt(f)(torch.ones(2))


@case("any")
def cached_function_keeps_its_order_of_use(opt):
    """An lru_cache evicts the entry that was used longest ago."""
    computed = []

    @functools.lru_cache(2)
    def scale(n):
        computed.append(n)
        return n * 2

    scale(1), scale(2)
    opt(lambda x: x * scale(1) * scale(2) * scale(1))(torch.ones(2))
    scale(3), scale(1)
    return computed


@case("any")
def enum_text_follows_state(opt):
    """An enum's __str__ that reads a setting gives the current text on each call."""
    settings = {"language": "en"}

    class Mode(enum.Enum):
        TRAIN = 1

        def __str__(self):
            return settings["language"]

    g = opt(lambda x: (x + 1, str(Mode.TRAIN)))
    first = g(torch.ones(2))
    settings["language"] = "fr"
    return [first, g(torch.ones(2))]


@case("any")
def pairwise_takes_its_iterator_at_once(opt):
    """itertools.pairwise calls __iter__ when it is made."""

    class Schedule:
        def __init__(self):
            self.times = [1, 2, 3]

        def __iter__(self):
            return iter(self.times)

    def f(x, schedule):
        steps = itertools.pairwise(schedule)
        schedule.times = [10, 20, 30]
        return [x * (end - start) for start, end in steps]

    return opt(f)(torch.ones(2), Schedule())


@case("any")
def ended_zip_asks_again(opt):
    """Each pass over an ended zip takes another item from its first iterator."""

    def f(x):
        items = iter([1, 2, 3, 4])
        pairs = zip(items, [0], strict=False)
        list(pairs), list(pairs)
        return x * sum(items)

    return opt(f)(torch.ones(2))


@case("any")
def deque_changed_while_reversed_raises(opt):
    """Popping from a deque while iterating backwards over it raises."""

    def f(x):
        window = collections.deque([1, 2, 3])
        for item in reversed(window):
            window.pop()
            x = x + item
        return x

    return outcome(opt(f), torch.ones(2))


@case("any")
def classmethod_binds_through_a_descriptor(opt):
    """classmethod over a decorator object binds as this Python does."""

    class Doubled:
        def __init__(self, function):
            self.function = function

        def __call__(self, *args):
            return self.function(*args)

        def __get__(self, owner, kind=None):
            return lambda x: self.function(owner, x) * 2

    class Layer:
        @classmethod
        @Doubled
        def apply(cls, x):
            return x + 1

    return opt(lambda x: Layer.apply(x))(torch.ones(2))


@case("any")
def sorting_scores_with_a_nan(opt):
    """Pairs of a score and a tensor are sorted into CPython's order when one score is NaN."""

    def f(x):
        scores = (3.0, math.nan, 1.0, 2.0, 0.0)
        return sorted([(score, x * i) for i, score in enumerate(scores)])[0][1]

    return opt(f)(torch.ones(2))


@case("any")
def dict_method_rejects_keywords(opt):
    """A plain dict's popitem takes no `last`."""
    return outcome(opt(lambda x, table: x * table.popitem(last=False)[1]), torch.ones(2), {"a": 2, "b": 3})


@case("any")
def item_getter_is_of_its_class(opt):
    """An itemgetter that the function makes is an instance of operator.itemgetter."""

    def f(x):
        key = operator.itemgetter(0)
        return x + 1 if isinstance(key, operator.itemgetter) else x - 1

    return opt(f)(torch.ones(2))


@case("any")
def replaced_kernel_is_used(opt):
    """A CPU kernel that is registered for sin computes sin."""
    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.simplefilter("ignore")
        library.impl("sin", torch.cos, "CPU")
        return opt(lambda x: x.sin() + 1)(torch.arange(4.0))


@case("any")
def argument_that_a_kernel_keeps_stays_valid(opt):
    """A tensor that a kernel written in Python has kept can be read after the call."""
    kept = []

    def flip(x, dims):
        kept.append(x)
        return x.clone()

    g, x = opt(lambda t: (t * 2).flip(0).sum()), torch.ones(4000, 4000)
    g(x)
    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.simplefilter("ignore")
        library.impl("flip", flip, "CPU")
        g(x)
    first = kept[0]
    del kept[1:]
    return first.sum()


@case("any")
def view_that_an_inner_kernel_keeps_stays_valid(opt):
    """So can a view that another operator's kernel has passed it."""
    kept = []

    def cat(tensors, dim=0):
        kept.extend(tensors)
        return torch.ones(400, 400, dtype=torch.complex64)

    g, x = opt(lambda t: (t * 2).to(torch.complex64).roll(1, 0).sum()), torch.ones(400, 400)
    g(x)
    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.simplefilter("ignore")
        library.impl("cat", cat, "CPU")
        g(x)
    g(x * 5)
    return [part.sum() for part in kept]


@case("any")
def write_that_fails_part_way_happens_once(opt):
    """The items that index_add_ added before it met a bad index are added once."""

    def f(totals, index):
        return totals.index_add_(0, index, torch.ones(2))

    totals = torch.zeros(4)
    return [outcome(opt(f), totals, torch.tensor([0, 9])), totals]


@case("any")
def large_write_through_data_before_an_error_happens_once(opt):
    """A large weight that is updated through .data before a bad index is updated once."""

    def f(weight, x, index):
        weight.data.add_(1)
        return x[index]

    weight = torch.zeros(LARGE)
    return [outcome(opt(f), weight, torch.ones(4), torch.tensor([9])), weight]


@case("any")
def unused_factorization_still_checks(opt):
    """cholesky_ex with check_errors raises for a bad matrix even if its result is unused."""

    def f(matrix):
        torch.linalg.cholesky_ex(matrix, check_errors=True)
        return matrix + 1

    return outcome(opt(f), -torch.eye(2))


@case("any")
def unused_operation_still_warns(opt):
    """An operation whose result is unused gives its warning."""

    def f(x):
        x[:1].std()
        return x + 1

    return warnings_of(opt(f), torch.ones(4))


@case("any")
def warning_that_is_an_error_stops_later_writes(opt):
    """Under an "error" filter, nothing after the operation that warns is done."""

    def f(steps, x):
        spread = x[:1].std()
        steps.add_(1)
        return spread

    steps = torch.zeros(())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return [outcome(opt(f), steps, torch.ones(4)), steps]


@case("any")
def log_handler_sees_tensors_as_they_were(opt):
    """A log handler that reads a tensor sees its value at the log call."""
    step, seen = torch.zeros(()), []
    logger = logger_calling(lambda record: seen.append(step.item()))

    def f(x):
        logger.warning("starting")
        step.add_(1)
        return x + 1

    return [opt(f)(torch.ones(2)), seen]


@case("any")
def log_handler_added_later_is_seen(opt):
    """What a handler that was added after the first call changes is seen by the rest of the function."""
    logger, records = logging.Logger("stress"), []
    logger.addHandler(logging.NullHandler())

    def f(x):
        logger.warning("step")
        return x * len(records)

    g = opt(f)
    first = g(torch.ones(2))
    logger.addHandler(logger_calling(records.append).handlers[0])
    return [first, g(torch.ones(2))]


@case("any")
def warnings_keep_their_order(opt):
    """warnings.warn comes before the warning of a later operation."""

    def f(x):
        warnings.warn("first", stacklevel=1)
        return x[:1].std()

    return warnings_of(opt(f), torch.ones(4))


@case("any")
def pointwise_result_of_windows_has_eagers_strides(opt):
    """Dropout of the absolute values of overlapping windows drops the same elements."""
    return opt(lambda x: F.dropout(x.unfold(0, 16, 1).abs()))(torch.arange(1.0, 20.0))


@case("any")
def clone_keeps_the_bytes_of_a_mask(opt):
    """Cloning bytes that are viewed as bool copies them as they are."""
    mask = torch.tensor([0, 1, 2, 255], dtype=torch.uint8).view(torch.bool)
    return opt(lambda m: m.clone())(mask).view(torch.uint8)
