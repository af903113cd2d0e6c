"""A stand-in does what its builtin does: with the same calls of the program's code, in the same order."""

import collections
import functools
import heapq
import importlib
import inspect
import itertools
import math
import operator
import pkgutil
import random
import types

import pytest
import torch

import torchtrace
from torchtrace._tracing import standins

X = torch.ones(1)


def assert_same_when_traced(program, *args):
    traced = torchtrace.optimize("eager", nopython=True)(lambda x: (x + 1, program(*args)))
    assert repr(traced(X)[1]) == repr(program(*args))


def test_a_format_that_some_values_fail_is_named_in_the_break():
    traced = torchtrace.optimize("eager", nopython=True)(lambda x: "%d" % x.sum())  # noqa: UP031
    with pytest.raises(torchtrace.GraphBreakError, match="formatting a tensor with %d"):
        traced(X)


class Source:
    """An iterator that goes on after it has ended, and notes each call."""

    def __init__(self, log):
        self.log, self.items = log, [1, 2, 2, None, 3, 0, None, None, 4]

    def __iter__(self):
        self.log.append("iter")
        return self

    def __next__(self):
        self.log.append("next")
        if not self.items or (item := self.items.pop(0)) is None:
            raise StopIteration
        return item


ITERATORS = {
    "accumulate": lambda a, b: itertools.accumulate(a),
    "accumulate from": lambda a, b: itertools.accumulate(a, operator.mul, initial=2),
    "chain": lambda a, b: itertools.chain(a, b),
    "compress": lambda a, b: itertools.compress(a, b),
    "cycle": lambda a, b: itertools.cycle(a),
    "dropwhile": lambda a, b: itertools.dropwhile(lambda n: n < 3, a),
    "enumerate": lambda a, b: enumerate(a, 5),
    "filter": lambda a, b: filter(None, a),
    "filterfalse": lambda a, b: itertools.filterfalse(lambda n: n % 2, a),
    "from_iterable": lambda a, b: itertools.chain.from_iterable(zip(a, b, strict=False)),
    "groupby": lambda a, b: itertools.starmap(lambda key, _: key, itertools.groupby(a)),
    "groups": lambda a, b: itertools.starmap(lambda key, group: [*group], itertools.groupby(a)),
    "islice": lambda a, b: itertools.islice(a, 1, 6, 2),
    "map": lambda a, b: map(operator.add, a, b),
    "pairwise": lambda a, b: itertools.pairwise(a),
    "product": lambda a, b: itertools.product(a, b),
    "sentinel": lambda a, b: iter(lambda: next(a, 7), 3),
    "takewhile": lambda a, b: itertools.takewhile(bool, a),
    "tee": lambda a, b: zip(*itertools.tee(enumerate(a)), strict=False),
    "zip": lambda a, b: zip(a, b, strict=False),
    "zip_longest": lambda a, b: itertools.zip_longest(a, itertools.islice(b, 1)),
}


@pytest.mark.parametrize("name", ITERATORS)
def test_an_iterator_asks_its_sources_when_the_real_one_does(name):
    def program(make):
        log = []
        iterator = make(Source(log), Source(log))
        log.append(isinstance(iterator, types.GeneratorType))
        for _ in range(12):
            log.append(next(iterator, "end"))
        return log

    assert_same_when_traced(program, ITERATORS[name])


class Rank:
    def __init__(self, number, log):
        self.number, self.log = number, log

    def __lt__(self, other):
        self.log.append((self.number, other.number))
        return self.number < other.number


ORDERINGS = {
    "sorted": sorted,
    "reverse": lambda ranks: sorted(ranks, reverse=True),
    "smallest": lambda ranks: heapq.nsmallest(1, ranks),
    "three smallest": lambda ranks: heapq.nsmallest(3, ranks),
    "three largest": lambda ranks: heapq.nlargest(3, ranks),
}


@pytest.mark.parametrize("size", [5, 90])
@pytest.mark.parametrize("name", ORDERINGS)
def test_items_are_compared_in_the_real_order(name, size):
    def program(arrange, numbers):
        log = []
        return [rank.number for rank in arrange([Rank(number, log) for number in numbers])], log

    numbers = random.Random(size).choices([*range(20), math.nan], k=size)
    assert_same_when_traced(program, ORDERINGS[name], numbers)


def test_an_error_in_a_comparison_reaches_its_handler():
    def program():
        try:
            return sorted([(1, object()), (1, object())])
        except TypeError as error:
            return str(error)

    assert_same_when_traced(program)


def test_a_list_is_reversed_as_it_changes():
    class Stack(list):
        pass

    def program(kind):
        items, seen = kind([1, 2, 3, 4]), []
        for item in reversed(items):
            seen.append(item)
            items[0] = 9
            items.pop()
        return seen

    assert_same_when_traced(program, list)
    assert_same_when_traced(program, Stack)


def test_getters_outlive_the_trace():
    def program():
        getters = (
            operator.itemgetter(0, 1),
            operator.attrgetter("real"),
            operator.methodcaller("split", sep="b"),
        )
        return getters, [get(target) for get, target in zip(getters, ("ab", 2, "abc"), strict=True)]

    assert_same_when_traced(program)


def test_an_ordered_dict_is_filled_through_overrides():
    class Halves(collections.OrderedDict):
        def __getitem__(self, key):
            return super().__getitem__(key) / 2

    def program():
        halves = Halves(a=8)
        return [*collections.OrderedDict(halves).items(), *halves.copy().items(), *dict(halves).items()]

    assert_same_when_traced(program)


def test_a_stand_in_takes_no_keyword_that_its_builtin_refuses():
    def keywords(function):
        parameters = inspect.signature(function).parameters.values()
        return {
            each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        }

    for file in pkgutil.iter_modules(standins.__path__):
        importlib.import_module(f"{standins.__name__}.{file.name}")
    for original, stand_in in standins.intrinsics.STAND_INS.items():
        if getattr(original, "__text_signature__", None) and original is not functools.partial:
            try:
                allowed = keywords(original)
            except ValueError:  # a default that has no spelling
                continue
            assert "kwargs" in original.__text_signature__ or keywords(stand_in) <= allowed, original
