"""Corners of Python in which a tracer could go wrong without a sign."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import operator
import os
import re
import threading
import traceback
import warnings
import weakref

import torch
from harness import case, opaque_call, outcome


def thrice(g):
    return [outcome(g, torch.tensor([1.0, 2.0]) * scale) for scale in (1, -1, 3)]


class Thing:
    pass


@dataclasses.dataclass(frozen=True)
class Shape:
    rows: int


@case("partial", max_graphs=2, min_ops=6)
def a_finalizer_runs_where_its_object_is_let_go(opt):
    events = []

    class Resource:
        def __del__(self):
            events.append("freed")

    def helper(x):
        held = Resource()  # noqa: F841
        return x * 2

    def f(x):
        resource = Resource()
        x = x + 1
        events.append("using")
        del resource
        events.append("after del")
        x = helper(x)
        events.append("after return")
        holder = [Resource()]
        opaque_call()
        holder = None  # noqa: F841
        return x, list(events)

    return thrice(opt(f))


@case("partial", max_graphs=1, min_ops=6)
def objects_die_on_time_when_a_resumed_graph_raises(opt):
    events = []

    def source(x):
        try:
            yield x
        finally:
            events.append("closed")

    def f(x):
        try:
            for item in source(x):
                opaque_call()
                x = item[torch.tensor([5])]
        except IndexError:
            events.append("caught")
        return x, list(events)

    return thrice(opt(f))


@case("partial", max_graphs=2, min_ops=6)
def a_weak_reference_dies_with_its_target(opt):
    def f(x):
        y, thing = x + 1, Thing()
        tensor_reference, reference = weakref.ref(y), weakref.ref(thing)
        was_alive = reference() is thing
        x = y * 2
        del y, thing
        return x, was_alive, reference() is None, tensor_reference() is None

    return thrice(opt(f))


@case("partial", max_graphs=1, min_ops=2)
def a_weak_reference_to_what_an_attribute_held(opt):
    owner = Thing()

    def f(x, reference):
        owner.child = None
        return x + 1, reference() is None

    g, results = opt(f), []
    for _ in range(2):
        owner.child = Thing()
        results.append(g(torch.ones(2), weakref.ref(owner.child)))
    return results


@case("partial", max_graphs=3, min_ops=9)
def an_abandoned_generator_is_closed_at_once(opt):
    def f(x):
        events = []

        def numbers():
            try:
                yield from range(5)
            finally:
                events.append("closed")

        for number in numbers():
            x = x + number
            if number == 2:
                break
        events.append("after")
        return x, events

    return thrice(opt(f))


@case("any")
def sets_and_deques_may_not_change_during_iteration(opt):
    def f(x, make, change, interrupt):
        items = make([1, 2])
        for item in items:
            interrupt()
            change(items, item + 10)
        return x + 1

    kinds = (set, set.add), (collections.deque, collections.deque.append)
    return [outcome(opt(f), torch.ones(2), *kind, pause) for kind in kinds for pause in (int, opaque_call)]


@case("partial", max_graphs=1, min_ops=3)
def a_returned_set_keeps_its_order(opt):
    def f(x):
        items = set(range(0, 400, 8))
        items -= set(range(32, 400, 8))
        return x + 1, items

    return [list(items) for _, items in thrice(opt(f))]


@case("partial", max_graphs=1, min_ops=3)
def a_map_goes_on_after_an_error(opt):
    def f(x):
        x, results, items = x + 1, [], map(lambda n: 6 // n, [1, 0, 2])
        for _ in range(3):
            try:
                results.append(next(items))
            except ZeroDivisionError:
                results.append(None)
        return x, results

    return thrice(opt(f))


@case("any")
def what_a_stand_in_models_is_real_when_it_escapes(opt):
    def f(x):
        return x + 1, operator.itemgetter(0), itertools.chain([1]), zip([1], [2])

    return [type(item) for item in opt(f)(torch.ones(2))]


@case("any")
def keys_made_of_ids(opt):
    a, b = Thing(), Thing()
    table, seen, saved = {(id(a), 1): "a"}, {(id(a), 1)}, id(a)

    def f(x, thing):
        return x + 1, table.get((id(thing), 1)), (id(thing), 1) in seen, id(thing) == saved

    g = opt(f)
    return [g(torch.ones(2), thing) for thing in (a, b, a)]


@case("whole", max_graphs=3)
def a_cache_keyed_by_frozen_dataclasses(opt):
    cache = {}

    def f(x):
        key = Shape(len(x))
        if key not in cache:
            cache[key] = torch.arange(key.rows)
        return x + cache[key], {key: {key}}

    return thrice(opt(f)), cache


@case("any")
def a_hash_with_effects_runs_as_often_as_in_eager(opt):
    calls = []

    class Noisy:
        def __hash__(self):
            calls.append("hash")
            return 1

    def f(x):
        return x + 1, len({Noisy(): 1})

    return thrice(opt(f)), calls


@case("whole", max_graphs=3)
def a_growing_history(opt):
    history = [0.0]

    def f(x):
        history.append(history[-1] + 1)
        return x * len(history) + history[-2]

    g = opt(f)
    return [g(torch.ones(2)) for _ in range(12)], history


@case("whole", max_graphs=1)
def tensors_in_printed_text(opt):
    def f(x):
        y = x * 2
        print(f"mean {y.mean():.3f}, all {y}", "{} and {v!r}".format(y, v=x), "%s / %.1f" % (y, y.sum()))
        message = "before: " + str(y)
        y.add_(1)
        print(message, [y], Shape(y), ", ".join(str(item) for item in y))
        return y, message

    return thrice(opt(f))


@case("partial", max_graphs=4, min_ops=6)
def text_of_a_tensor_that_is_looked_into(opt):
    def f(x):
        text = f"{x.sum():.1f}"
        return x * len(text), text.split("."), text == "3.0", outcome(format, x, ".1f"), {text: 1}

    return thrice(opt(f))


@case("partial", max_graphs=2, min_ops=3)
def a_log_handler_shares_a_list_with_the_function(opt):
    lines = []

    class Collector(logging.Handler):
        def emit(self, record):
            lines.append(record.getMessage())

    logger = logging.Logger("shared")
    logger.addHandler(Collector())

    def f(x):
        lines.append("before")
        logger.warning("logged")
        return x + len(lines)

    return thrice(opt(f)), lines


@case("partial", max_graphs=1, min_ops=3)
def warnings_recorded_inside_the_function(opt):
    def f(x):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            x = x + 1
            warnings.warn("careful", stacklevel=1)
            count = len(caught)
        return x, count

    return thrice(opt(f))


@case("partial", max_graphs=1, min_ops=3)
def classes_locks_and_string_subclasses(opt):
    lock = threading.Lock()

    def f(x):
        class Name(str):
            def shout(self):
                return self.upper() + "!"

        with lock:
            x = x + 1
            held = lock.locked()
        return x, held, Name("a").shout(), {Name("a"): 1}["a"], f"{Name('b')}", Name("c") in {"c"}

    return thrice(opt(f)), lock.locked()


@case("any")
def errors_that_python_words_in_its_own_way(opt):
    class Sealed:
        __slots__ = ()
        __iter__ = None
        limit = 1

    actions = (
        lambda: [*5],
        lambda: print(*5),
        lambda: 1 in Thing(),
        lambda: list(Sealed()),
        lambda: setattr(Sealed(), "limit", 2),
        lambda: Thing[int],
        lambda: reversed({1}),
        lambda: [1] + collections.deque([2]),
        lambda: collections.deque([1])[:1],
        lambda: "a" + Thing(),
        lambda: {[]: 1},
        lambda: {Thing: 1}[[]],
    )
    return [opt(lambda x: (x + 1, outcome(action)))(torch.ones(2)) for action in actions]


@case("whole", max_graphs=2)
def numpy_scalars_as_operands(opt):
    import numpy

    def f(x, scale, count):
        return scale * x + count, x / scale > count

    g = opt(f)
    return [g(torch.ones(2), numpy.float32(scale), numpy.int64(2)) for scale in (0.1, 0.2, 0.3, 0.4)]


@case("partial", max_graphs=1, min_ops=3)
def a_traceback_keeps_the_frames_that_an_exception_passed(opt):
    def inner(x):
        try:
            return os.fspath(x + 1)
        except KeyError:
            return x

    def f(x):
        try:
            return inner(x)
        except TypeError as error:
            return [frame.name for frame in traceback.extract_tb(error.__traceback__)]

    return thrice(opt(f))


@case("partial", max_graphs=1, min_ops=3)
def a_caught_exception_keeps_nothing_alive(opt):
    def f(x):
        thing = Thing()
        reference = weakref.ref(thing)
        with contextlib.suppress(TypeError):
            os.fspath(x)
        return x + 1, reference

    return [reference() for _, reference in thrice(opt(f))]


@case("any")
def a_failure_between_writes_to_two_views_of_one_tensor(opt):
    def f(x, y, index):
        x.add_(1)
        try:
            chosen = x[index]
        except IndexError:
            chosen = None
        return y.mul_(2), chosen

    g, x = opt(f), torch.ones(3)
    return [g(x, x.view(3), torch.tensor([at])) for at in (0, 5)]


@case("whole")
def a_bound_method_of_a_pattern_is_returned(opt):
    pattern = re.compile("a+")
    _, find = opt(lambda x: (x + 1, pattern.findall))(torch.ones(2))
    return find("baab")


@case("whole")
def a_tuple_that_needs_no_copy_is_itself(opt):
    """Repeating once and adding nothing give back the very tuple, but not one of a subclass."""
    Pair = collections.namedtuple("Pair", "first second")

    def f(x, given):
        made, empty, pair = (x + 1, 2), given[:0], Pair(x, x)
        return [
            (t * 1 is t, 1 * t is t, t + empty is t, empty + t is t, t * 2 is t) for t in (given, made, pair)
        ]

    return opt(f)(torch.ones(2), (1, 2))


@case("partial", max_graphs=2, min_ops=2)
def dict_methods_go_around_an_ordered_dicts_order(opt):
    """dict's own methods see and change the storage of an OrderedDict, and not its order."""

    class Ordered(collections.OrderedDict):
        pass

    def f(x, given):
        made = Ordered(a=1, b=2, c=3)
        dict.__delitem__(made, "b")
        dict.__setitem__(given, "z", 0)
        return x + 1, list(dict.keys(made)), len(made), outcome(list, made), len(given), outcome(list, given)

    def g(x, given):
        dict.__delitem__(given, "a")
        return x + 1, outcome(lambda: [key for key in given])

    return opt(f)(torch.ones(2), Ordered(a=1)), opt(g)(torch.ones(2), Ordered(a=1, b=2))
