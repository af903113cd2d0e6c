"""Lazy iterators, and the functions that consume one.

The real ones call iter() on their arguments at once, so most of these are a function around a generator. That
takes items with `next`, since a `for` would call __iter__ again.

Many have no end of their own, and ask an ended source again on each call. Their generators yield `MISSING`,
which the tracer takes for StopIteration, and stay suspended.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from torchtrace._tracing.standins.intrinsics import (
    MISSING,
    evaluate,
    is_constant,
    is_late,
    stands_in_for,
    unsupported,
)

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


def _is_number(value: Any) -> bool:
    return is_constant(value) or is_late(value)


@stands_in_for(sum)
def sum_(iterable: Any, /, start: Any = 0) -> Any:
    if isinstance(start, (str, bytes)):
        unsupported("a sum of strings")
    # The real sum adds floats with more care than `+`, so leading numbers are left to it.
    items = iter(iterable)
    numbers: list[Any] = []
    item = next(items, MISSING)
    while _is_number(item) and _is_number(start):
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
        if key is None and best_rank is not MISSING and (is_late(item) or is_late(best)):
            best = best_rank = evaluate(real, best, item)
        elif best_rank is MISSING or beats(rank, best_rank):
            best, best_rank = item, rank
    return evaluate(real, ()) if best is MISSING else best


@stands_in_for(min)
def min_(*args: Any, key: Any = None, default: Any = MISSING) -> Any:
    return _extremum(min, operator.lt, args, key, default)


@stands_in_for(max)
def max_(*args: Any, key: Any = None, default: Any = MISSING) -> Any:
    return _extremum(max, operator.gt, args, key, default)


def _enumerate(items: Items, index: int) -> Items:
    while True:
        while (item := next(items, MISSING)) is not MISSING:
            index += 1  # first, so that the real enumerate can go on from it
            yield index - 1, item
        yield MISSING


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


def _next_row(iterators: list[Items], strict: bool) -> Any:
    row: list[Any] = []
    for items in iterators:
        if (item := next(items, MISSING)) is MISSING:
            if strict:
                _check_all_ended(iterators, len(row))
            return MISSING
        row.append(item)
    return tuple(row)


def _zip(iterators: list[Items], strict: bool) -> Items:
    while iterators:
        yield _next_row(iterators, strict)


@stands_in_for(zip)
def zip_(*iterables: Any, strict: bool = False) -> Items:
    return _zip([iter(iterable) for iterable in iterables], bool(strict))


def _mapped(function: Function, rows: Items) -> Items:
    while True:
        row = next(rows, MISSING)
        yield row if row is MISSING else function(*row)


@stands_in_for(map)
def map_(function: Function, iterable: Any, /, *others: Any) -> Items:
    return _mapped(function, zip_(iterable, *others))


@stands_in_for(itertools.starmap)
def starmap(function: Function, iterable: Any, /) -> Items:
    return _mapped(function, iter(iterable))


def _filtered(test: Function | None, items: Items, wanted: bool) -> Items:
    while True:
        item = next(items, MISSING)
        if item is MISSING or bool(item if test is None else test(item)) is wanted:
            yield item


@stands_in_for(filter)
def filter_(test: Function | None, iterable: Any, /) -> Items:
    return _filtered(test, iter(iterable), True)


@stands_in_for(itertools.filterfalse)
def filterfalse(test: Function | None, iterable: Any, /) -> Items:
    return _filtered(test, iter(iterable), False)


@stands_in_for(itertools.compress)
def compress(data: Any, selectors: Any) -> Items:
    return _mapped(lambda item, _: item, _filtered(lambda pair: pair[1], zip_(data, selectors), True))


def _chain(sources: Items) -> Items:
    while (source := next(sources, MISSING)) is not MISSING:
        for item in source:  # noqa: UP028, since `yield from` would pass close() on
            yield item


@stands_in_for(itertools.chain)
def chain(*iterables: Any) -> Items:
    return _chain(iter(iterables))


@stands_in_for(vars(itertools.chain)["from_iterable"])
def chain_from_iterable(cls: type, iterables: Any, /) -> Items:
    return _chain(iter(iterables))


def _count(start: Any, step: Any) -> Items:
    while True:
        yield start
        start = start + step


@stands_in_for(itertools.count)
def count(start: Any = 0, step: Any = 1) -> Items:
    if type(start) not in (int, float) or type(step) not in (int, float):
        unsupported("counting with these values")
    return _count(start, step)


@stands_in_for(itertools.repeat)
def repeat(object: Any, times: int = MISSING) -> Items:
    return (object for _ in (_count(0, 1) if times is MISSING else range(times)))


def _cycle(items: Items) -> Items:
    seen = []
    while (item := next(items, MISSING)) is not MISSING:
        seen.append(item)
        yield item
    while seen:
        yield from seen


@stands_in_for(itertools.cycle)
def cycle(iterable: Any, /) -> Items:
    return _cycle(iter(iterable))


def _accumulate(items: Items, function: Function, total: Any) -> Items:
    if total is not MISSING:
        yield total
    while True:
        if (item := next(items, MISSING)) is not MISSING:
            item = total = item if total is MISSING else function(total, item)
        yield item


@stands_in_for(itertools.accumulate)
def accumulate(iterable: Any, func: Function | None = None, *, initial: Any = None) -> Items:
    function = operator.add if func is None else func
    return _accumulate(iter(iterable), function, MISSING if initial is None else initial)


def _pairwise(items: Items) -> Items:
    previous = next(items, MISSING)
    while previous is not MISSING and (item := next(items, MISSING)) is not MISSING:
        yield previous, item
        previous = item


@stands_in_for(itertools.pairwise)
def pairwise(iterable: Any, /) -> Items:
    return _pairwise(iter(iterable))


def _takewhile(test: Function, items: Items) -> Items:
    while (item := next(items, MISSING)) is MISSING or test(item):
        yield item


@stands_in_for(itertools.takewhile)
def takewhile(test: Function, iterable: Any, /) -> Items:
    return _takewhile(test, iter(iterable))


@stands_in_for(itertools.dropwhile)
def dropwhile(test: Function, iterable: Any, /) -> Items:
    has_begun = False

    def is_kept(item: Any) -> bool:
        nonlocal has_begun
        has_begun = has_begun or not test(item)
        return has_begun

    return _filtered(is_kept, iter(iterable), True)


def _islice(items: Items, start: int, stop: int | None, step: int) -> Items:
    for index in _count(0, 1) if stop is None else range(max(start, stop)):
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


def _zip_longest(iterators: list[Items | None], fillvalue: Any) -> Items:
    active = len(iterators)
    while active:
        row = []
        for position, items in enumerate(iterators):
            item = MISSING if items is None else next(items, MISSING)
            if item is MISSING and items is not None:
                iterators[position] = None
                active -= 1
                if not active:
                    return
            row.append(fillvalue if item is MISSING else item)
        yield tuple(row)


@stands_in_for(itertools.zip_longest)
def zip_longest(*iterables: Any, fillvalue: Any = None) -> Items:
    return _zip_longest([iter(iterable) for iterable in iterables], fillvalue)


@stands_in_for(itertools.product)
def product(*iterables: Any, repeat: int = 1) -> Items:
    if repeat < 1:
        unsupported("a product that is repeated less than once")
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
        index = 0
        while True:
            if index == len(seen) and (item := next(items, MISSING)) is not MISSING:
                seen.append(item)
            if index == len(seen):
                yield MISSING
            else:
                yield seen[index]
                index += 1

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
        while turn == own_turn:
            item = MISSING
            if is_pending_in(group_key):
                item, pending = pending, MISSING
            yield item

    def groups() -> Items:
        nonlocal pending, turn
        current = MISSING
        while True:
            turn += 1
            while is_pending_in(current):
                pending = MISSING
            if pending is MISSING:
                yield MISSING
            else:
                current = pending_key
                yield current, group(current, turn)

    return groups()


def _backwards(sequence: Any, size: int) -> Items:
    for index in range(size - 1, -1, -1):
        try:
            item = sequence[index]
        except (IndexError, StopIteration):
            return
        yield item


@stands_in_for(reversed)
def reversed_(sequence: Any, /) -> Any:
    if not hasattr(type(sequence), "__getitem__") and not hasattr(type(sequence), "__reversed__"):
        unsupported("reversing what is not a sequence")
    if type(sequence) is range or not hasattr(type(sequence), "__reversed__"):
        return _backwards(sequence, len(sequence))
    return type(sequence).__reversed__(sequence)


def _until(function: Function, sentinel: Any) -> Items:
    while not ((item := function()) is sentinel or sentinel == item):
        yield item


@stands_in_for(iter)
def iter_(function: Function, sentinel: Any, /) -> Items:
    if not callable(function):
        unsupported("iter() with a sentinel, of what is not callable")
    return _until(function, sentinel)
