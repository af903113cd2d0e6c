"""Lazy iterators, and the functions that consume one.

The real ones call iter() on their arguments at once, so most of these are a function around a generator.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from torchtrace._tracing.standins.intrinsics import MISSING, evaluate, is_constant, stands_in_for, unsupported

Items = Iterator[Any]
Function = Callable[..., Any]


@stands_in_for(all)
def all_(iterable: Any, /) -> bool:
    for item in iterable:  # noqa: SIM110
        if not item:
            return False
    return True


@stands_in_for(any)
def any_(iterable: Any, /) -> bool:
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


@stands_in_for(sum)
def sum_(iterable: Any, /, start: Any = 0) -> Any:
    if isinstance(start, (str, bytes)):
        unsupported("a sum of strings")
    # The real sum adds floats with more care than `+`, so leading numbers are left to it.
    items = iter(iterable)
    numbers: list[Any] = []
    item = next(items, MISSING)
    while is_constant(item) and is_constant(start):
        numbers.append(item)
        item = next(items, MISSING)
    total = evaluate(sum, numbers, start) if numbers else start
    while item is not MISSING:
        total = total + item
        item = next(items, MISSING)
    return total


@stands_in_for(functools.reduce)
def reduce(function: Function, iterable: Any, initial: Any = MISSING, /) -> Any:
    items = iter(iterable)
    total = next(items, MISSING) if initial is MISSING else initial
    if total is MISSING:
        unsupported("reduce() of nothing")
    while (item := next(items, MISSING)) is not MISSING:
        total = function(total, item)
    return total


@stands_in_for(math.prod)
def prod(iterable: Any, /, *, start: Any = 1) -> Any:
    return reduce(operator.mul, iterable, start)


def _extremum(real: Function, beats: Function, args: tuple[Any, ...], key: Any, default: Any) -> Any:
    if (
        len(args) == 2
        and key is None
        and default is MISSING
        and is_constant(args[0])
        and is_constant(args[1])
    ):
        return evaluate(real, *args)  # which keeps a number that varies from being pinned
    if not args or (len(args) > 1 and default is not MISSING):
        unsupported("these arguments of min() or max()")
    best, best_rank = default, MISSING
    for item in args[0] if len(args) == 1 else args:
        rank = item if key is None else key(item)
        if best_rank is MISSING or beats(rank, best_rank):
            best, best_rank = item, rank
    return evaluate(real, ()) if best is MISSING else best


@stands_in_for(min)
def min_(*args: Any, key: Any = None, default: Any = MISSING) -> Any:
    return _extremum(min, operator.lt, args, key, default)


@stands_in_for(max)
def max_(*args: Any, key: Any = None, default: Any = MISSING) -> Any:
    return _extremum(max, operator.gt, args, key, default)


def _enumerate(items: Items, index: int) -> Items:
    while (item := next(items, MISSING)) is not MISSING:  # a `for` would call __iter__ again
        yield index, item
        index += 1


@stands_in_for(enumerate)
def enumerate_(iterable: Any, start: int = 0) -> Items:
    return _enumerate(iter(iterable), operator.index(start))


def _zip_strictly(lengths: list[int]) -> None:
    list(zip(*map(range, lengths), strict=True))


def _check_all_ended(iterators: list[Items], ended: int) -> None:
    """Have the real zip raise for iterators of which that one was the first to end."""
    if ended:
        evaluate(_zip_strictly, [1] * ended + [0])
    for position in range(1, len(iterators)):
        if next(iterators[position], MISSING) is not MISSING:
            evaluate(_zip_strictly, [0] * position + [1])


def _zip(iterators: list[Items], strict: bool) -> Items:
    while iterators:
        row: list[Any] = []
        for items in iterators:
            item = next(items, MISSING)
            if item is MISSING:
                if strict:
                    _check_all_ended(iterators, len(row))
                return
            row.append(item)
        yield tuple(row)


@stands_in_for(zip)
def zip_(*iterables: Any, strict: bool = False) -> Items:
    return _zip([iter(iterable) for iterable in iterables], strict)


@stands_in_for(map)
def map_(function: Function, iterable: Any, /, *others: Any) -> Items:
    return (function(*row) for row in zip_(iterable, *others))


@stands_in_for(filter)
def filter_(test: Function | None, iterable: Any, /) -> Items:
    return (item for item in iterable if (item if test is None else test(item)))


@stands_in_for(itertools.filterfalse)
def filterfalse(test: Function | None, iterable: Any, /) -> Items:
    return (item for item in iterable if not (item if test is None else test(item)))


@stands_in_for(itertools.starmap)
def starmap(function: Function, iterable: Any, /) -> Items:
    return (function(*row) for row in iterable)


@stands_in_for(itertools.compress)
def compress(data: Any, selectors: Any) -> Items:
    return (item for item, is_selected in zip_(data, selectors) if is_selected)


@stands_in_for(itertools.chain)
def chain(*iterables: Any) -> Items:
    return (item for iterable in iterables for item in iterable)


@stands_in_for(vars(itertools.chain)["from_iterable"])
def chain_from_iterable(cls: type, iterables: Any, /) -> Items:
    return (item for iterable in iterables for item in iterable)


@stands_in_for(itertools.count)
def count(start: Any = 0, step: Any = 1) -> Items:
    while True:
        yield start
        start = start + step


@stands_in_for(itertools.repeat)
def repeat(object: Any, times: int | None = None) -> Items:
    return (object for _ in (count() if times is None else range(times)))


@stands_in_for(itertools.cycle)
def cycle(iterable: Any, /) -> Items:
    seen = []
    for item in iterable:
        seen.append(item)
        yield item
    while seen:
        yield from seen


@stands_in_for(itertools.accumulate)
def accumulate(iterable: Any, func: Function | None = None, *, initial: Any = None) -> Items:
    total = MISSING
    for item in iterable if initial is None else chain((initial,), iterable):
        total = item if total is MISSING else (func or operator.add)(total, item)
        yield total


@stands_in_for(itertools.pairwise)
def pairwise(iterable: Any, /) -> Items:
    previous = MISSING
    for item in iterable:
        if previous is not MISSING:
            yield previous, item
        previous = item


@stands_in_for(itertools.takewhile)
def takewhile(test: Function, iterable: Any, /) -> Items:
    for item in iterable:
        if not test(item):
            return
        yield item


@stands_in_for(itertools.dropwhile)
def dropwhile(test: Function, iterable: Any, /) -> Items:
    is_dropping = True
    for item in iterable:
        is_dropping = is_dropping and test(item)
        if not is_dropping:
            yield item


def _islice(items: Items, start: int, stop: int | None, step: int) -> Items:
    for index in count() if stop is None else range(max(start, stop)):
        item = next(items, MISSING)
        if item is MISSING:
            return
        if index >= start and (index - start) % step == 0:
            yield item


@stands_in_for(itertools.islice)
def islice(iterable: Any, /, *bounds: int | None) -> Items:
    span = slice(*bounds)
    start, step = span.start or 0, 1 if span.step is None else span.step
    if start < 0 or (span.stop or 0) < 0 or step < 1:
        unsupported("these bounds of islice()")
    return _islice(iter(iterable), start, span.stop, step)


@stands_in_for(itertools.zip_longest)
def zip_longest(*iterables: Any, fillvalue: Any = None) -> Items:
    iterators = [chain(iterable) for iterable in iterables]  # a generator stays exhausted
    while True:
        row = [next(items, MISSING) for items in iterators]
        if all(item is MISSING for item in row):
            return
        yield tuple(fillvalue if item is MISSING else item for item in row)


@stands_in_for(itertools.product)
def product(*iterables: Any, repeat: int = 1) -> Items:
    rows: list[tuple[Any, ...]] = [()]
    for pool in [tuple(iterable) for iterable in iterables] * repeat:
        rows = [(*row, item) for row in rows for item in pool]
    return chain(rows)


def _chosen_by_position(real: Function, iterable: Any, size: int | None) -> Items:
    pool = tuple(iterable)
    return (tuple(pool[index] for index in row) for row in evaluate(_positions, real, len(pool), size))


def _positions(real: Function, total: int, size: int | None) -> list[Any]:
    return list(real(range(total), size))


@stands_in_for(itertools.combinations)
def combinations(iterable: Any, r: int) -> Items:
    return _chosen_by_position(itertools.combinations, iterable, r)


@stands_in_for(itertools.combinations_with_replacement)
def combinations_with_replacement(iterable: Any, r: int) -> Items:
    return _chosen_by_position(itertools.combinations_with_replacement, iterable, r)


@stands_in_for(itertools.tee)
def tee(iterable: Any, n: int = 2, /) -> tuple[Items, ...]:
    items = iter(iterable)
    seen: list[Any] = []

    def branch() -> Items:
        for index in count():
            if index == len(seen):
                if (item := next(items, MISSING)) is MISSING:
                    return
                seen.append(item)
            yield seen[index]

    if n < 0:
        unsupported("a negative number of branches")
    return tuple(branch() for _ in range(n))


@stands_in_for(*filter(None, [getattr(itertools, "batched", None)]))
def batched(iterable: Any, n: int) -> Items:
    if n < 1:
        unsupported("batches of nothing")
    items = iter(iterable)
    return _until(lambda: tuple(_islice(items, 0, n, 1)), ())


@stands_in_for(itertools.permutations)
def permutations(iterable: Any, r: int | None = None) -> Items:
    return _chosen_by_position(itertools.permutations, iterable, r)


@stands_in_for(itertools.groupby)
def groupby(iterable: Any, key: Function | None = None) -> Items:
    items = iter(iterable)
    pending, pending_key, turn = MISSING, MISSING, 0

    def is_pending_in(group_key: Any) -> bool:
        nonlocal pending, pending_key
        if pending is MISSING:
            pending = next(items, MISSING)
            pending_key = pending if key is None or pending is MISSING else key(pending)
        return (
            pending is not MISSING
            and group_key is not MISSING
            and bool(group_key is pending_key or group_key == pending_key)
        )

    def group(group_key: Any, own_turn: int) -> Items:
        nonlocal pending
        while turn == own_turn and is_pending_in(group_key):
            item, pending = pending, MISSING
            yield item

    current = MISSING
    while True:
        turn += 1
        while is_pending_in(current):
            pending = MISSING
        if pending is MISSING:
            return
        current = pending_key
        yield current, group(current, turn)


def _backwards(sequence: Any, size: int) -> Items:
    for index in range(size - 1, -1, -1):
        if index >= len(sequence):
            return
        yield sequence[index]


@stands_in_for(reversed)
def reversed_(sequence: Any, /) -> Any:
    if not hasattr(type(sequence), "__getitem__") and not hasattr(type(sequence), "__reversed__"):
        unsupported("reversing what is not a sequence")
    if type(sequence) in (list, range) or not hasattr(type(sequence), "__reversed__"):
        return _backwards(sequence, len(sequence))
    return type(sequence).__reversed__(sequence)


def _until(function: Function, sentinel: Any) -> Items:
    while not ((item := function()) is sentinel or item == sentinel):
        yield item


@stands_in_for(iter)
def iter_(function: Function, sentinel: Any, /) -> Items:
    return _until(function, sentinel)
