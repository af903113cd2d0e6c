"""Sorting, bisection and heaps. Where it can be seen, items are compared in the order that CPython would."""

import bisect
import functools
import heapq
import operator
from collections.abc import Callable
from typing import Any

from torchtrace._tracing.standins.intrinsics import evaluate, is_constant, order, stands_in_for, unsupported

Key = Callable[[Any], Any] | None
Comparison = Callable[[Any, Any], Any]


def _order_of_constants(ranks: list[Any]) -> list[int]:
    return sorted(range(len(ranks)), key=ranks.__getitem__)


@stands_in_for(sorted)
def sorted_(iterable: Any, /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    items = [*iterable]
    if type(reverse) not in (bool, int):
        unsupported("this value of reverse")
    ranks = items if key is None else [key(item) for item in items]
    direction = -1 if reverse else 1
    items, ranks = items[::direction], ranks[::direction]
    positions = evaluate(_order_of_constants, ranks) if all(map(is_constant, ranks)) else order(ranks)
    return [items[position] for position in positions][::direction]


@stands_in_for(list.sort)
def sort(self: Any, /, *, key: Any = None, reverse: bool = False) -> None:
    list.__setitem__(self, slice(None), sorted_(list.copy(self), key=key, reverse=reverse))


class _Compared:
    """What functools.cmp_to_key makes of an item."""

    def __init__(self, compare: Callable[[Any, Any], Any], obj: Any) -> None:
        self.compare, self.obj = compare, obj

    def __lt__(self, other: "_Compared") -> Any:
        return self.compare(self.obj, other.obj) < 0

    def __gt__(self, other: "_Compared") -> Any:
        return self.compare(self.obj, other.obj) > 0

    def __le__(self, other: "_Compared") -> Any:
        return self.compare(self.obj, other.obj) <= 0

    def __ge__(self, other: "_Compared") -> Any:
        return self.compare(self.obj, other.obj) >= 0

    def __eq__(self, other: Any) -> Any:
        return self.compare(self.obj, other.obj) == 0


@stands_in_for(functools.cmp_to_key)
def cmp_to_key(mycmp: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    return lambda obj: _Compared(mycmp, obj)


def _boundary(items: Any, low: int, high: int | None, key: Key, is_beyond: Callable[[Any], Any]) -> int:
    if low < 0 or (high or 0) < 0:
        unsupported("a negative bound of a bisection")
    high = len(items) if high is None else high
    while low < high:
        middle = (low + high) // 2
        if is_beyond(items[middle] if key is None else key(items[middle])):
            high = middle
        else:
            low = middle + 1
    return low


@stands_in_for(bisect.bisect_left)
def bisect_left(a: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Key = None) -> int:
    return _boundary(a, lo, hi, key, lambda rank: not rank < x)


@stands_in_for(bisect.bisect_right)
def bisect_right(a: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Key = None) -> int:
    return _boundary(a, lo, hi, key, lambda rank: x < rank)


@stands_in_for(bisect.insort_left)
def insort_left(a: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Key = None) -> None:
    a.insert(bisect_left(a, x if key is None else key(x), lo, hi, key=key), x)


@stands_in_for(bisect.insort_right)
def insort_right(a: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Key = None) -> None:
    a.insert(bisect_right(a, x if key is None else key(x), lo, hi, key=key), x)


def _checked_heap(heap: Any, least_size: int = 0) -> list[Any]:
    if type(heap) is not list or len(heap) < least_size:
        unsupported("a heap that is empty or not a list")
    return heap


def _rise(heap: list[Any], at: int, top: int, precedes: Comparison = operator.lt) -> None:
    while at > top and precedes(heap[at], heap[parent := (at - 1) // 2]):
        heap[at], heap[parent] = heap[parent], heap[at]
        at = parent


def _settle(heap: list[Any], top: int, precedes: Comparison = operator.lt) -> None:
    """Sink an item all the way along the children that come first, then let it rise to its place."""
    at = top
    while (child := 2 * at + 1) < len(heap):
        if child + 1 < len(heap) and not precedes(heap[child], heap[child + 1]):
            child += 1
        heap[at], heap[child] = heap[child], heap[at]
        at = child
    _rise(heap, at, top, precedes)


@stands_in_for(heapq.heappush)
def heap_push(heap: Any, item: Any, /) -> None:
    _checked_heap(heap).append(item)
    _rise(heap, len(heap) - 1, 0)


@stands_in_for(heapq.heapreplace)
def heap_replace(heap: Any, item: Any, /) -> Any:
    smallest, heap[0] = _checked_heap(heap, 1)[0], item
    _settle(heap, 0)
    return smallest


@stands_in_for(heapq.heappop)
def heap_pop(heap: Any, /) -> Any:
    last = _checked_heap(heap, 1).pop()
    return heap_replace(heap, last) if heap else last


@stands_in_for(heapq.heappushpop)
def heap_push_pop(heap: Any, item: Any, /) -> Any:
    return heap_replace(heap, item) if _checked_heap(heap) and heap[0] < item else item


@stands_in_for(heapq.heapify)
def heapify(heap: Any, /) -> None:
    for top in reversed(range(len(_checked_heap(heap)) // 2)):
        _settle(heap, top)


def _is_larger(left: Any, right: Any) -> Any:
    return right < left


def _for_max_heaps(name: str) -> object:
    """nsmallest uses these, which are public from Python 3.14."""
    return getattr(heapq, f"{name}_max", None) or getattr(heapq, f"_{name}_max")


@stands_in_for(_for_max_heaps("heapify"))
def heapify_max(heap: Any, /) -> None:
    for top in reversed(range(len(_checked_heap(heap)) // 2)):
        _settle(heap, top, _is_larger)


@stands_in_for(_for_max_heaps("heapreplace"))
def heap_replace_max(heap: Any, item: Any, /) -> Any:
    largest, heap[0] = _checked_heap(heap, 1)[0], item
    _settle(heap, 0, _is_larger)
    return largest
