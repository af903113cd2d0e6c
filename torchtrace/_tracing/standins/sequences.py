"""Methods of list, tuple and deque that compare items, or follow from others.

To the tracer a deque is a list with a `maxlen`, so list's own methods work on it here.
"""

import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torchtrace._tracing.standins.intrinsics import (
    empty_deque,
    evaluate,
    methods,
    stands_in_for,
    unsupported,
)
from torchtrace._tracing.standins.protocols import search

_TYPES = (list, tuple, deque)


def _stored(sequence: Any) -> list[Any]:
    """The items, whatever a subclass makes of iteration."""
    return [*(tuple if isinstance(sequence, tuple) else list).__iter__(sequence)]


def _call_on_empty(kind: type, method: str, wanted: Any) -> None:
    getattr(kind(), method)(wanted)


def _raise_absent(sequence: Any, method: str, wanted: Any) -> NoReturn:
    """Each type and each Python has its own words for it, some of which show the item."""
    kind = next(kind for kind in _TYPES if isinstance(sequence, kind))
    shows_item = kind is deque or (kind is list and method == "index")
    evaluate(_call_on_empty, kind, method, wanted if shows_item else None)
    unsupported("an item that is both absent and present")


@stands_in_for(*methods("__contains__", *_TYPES))
def contains(self: Any, wanted: Any, /) -> bool:
    return search(_stored(self), wanted)


@stands_in_for(*methods("count", *_TYPES))
def count(self: Any, wanted: Any, /) -> int:
    return len([item for item in _stored(self) if item is wanted or item == wanted])


@stands_in_for(*methods("index", *_TYPES))
def index(self: Any, wanted: Any, start: int = 0, stop: int = sys.maxsize, /) -> int:
    items = _stored(self)
    for position in range(len(items))[operator.index(start) : operator.index(stop)]:
        if items[position] is wanted or items[position] == wanted:
            return position
    _raise_absent(self, "index", wanted)


@stands_in_for(*methods("remove", list, deque))
def remove(self: Any, wanted: Any, /) -> None:
    for position, item in enumerate(_stored(self)):
        if item is wanted or item == wanted:
            list.pop(self, position)
            return
    _raise_absent(self, "remove", wanted)


def _stand_in_for_comparison(name: str, compare: Callable[[Any, Any], Any]) -> None:
    @stands_in_for(*methods(name, list, tuple))
    def comparison(self: Any, other: Any, /) -> Any:
        if not isinstance(other, list if isinstance(self, list) else tuple):
            return NotImplemented
        left, right = _stored(self), _stored(other)
        is_equality = name in ("__eq__", "__ne__")
        if not (is_equality and isinstance(self, list) and len(left) != len(right)):
            for ours, theirs in zip(left, right, strict=False):
                if not (ours is theirs or ours == theirs):
                    return name == "__ne__" if is_equality else compare(ours, theirs)
        return compare(len(left), len(right))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _stand_in_for_comparison(f"__{_name}__", getattr(operator, _name))


@stands_in_for(list.__imul__)
def repeat_in_place(self: Any, times: int, /) -> Any:
    list.__setitem__(self, slice(None), _stored(self) * times)
    return self


def _list_backwards(sequence: Any, size: int) -> Iterator[Any]:
    while 0 < size <= list.__len__(sequence):
        size -= 1
        yield list.__getitem__(sequence, size)


@stands_in_for(list.__reversed__)
def list_backwards(self: Any, /) -> Any:
    return _list_backwards(self, list.__len__(self))


@stands_in_for(deque.__reversed__)
def deque_backwards(self: Any, /) -> Any:
    items = _stored(self)
    return (items.pop() for _ in self)  # The forward iterator breaks the graph if the deque changes.


@stands_in_for(deque)
def make_deque(iterable: Any = (), maxlen: int | None = None) -> Any:
    if maxlen is not None and maxlen < 0:
        unsupported("a negative maxlen")
    made = empty_deque(maxlen)
    extend(made, iterable)
    return made


def _add(self: Any, item: Any, at: int, overflow: int) -> None:
    list.insert(self, at, item)
    if self.maxlen is not None and len(self) > self.maxlen:
        list.pop(self, overflow)


@stands_in_for(deque.append)
def append(self: Any, item: Any, /) -> None:
    _add(self, item, len(self), 0)


@stands_in_for(deque.appendleft)
def append_left(self: Any, item: Any, /) -> None:
    _add(self, item, 0, -1)


@stands_in_for(deque.extend)
def extend(self: Any, iterable: Any, /) -> None:
    for item in [*self] if iterable is self else iterable:
        append(self, item)


@stands_in_for(deque.extendleft)
def extend_left(self: Any, iterable: Any, /) -> None:
    for item in iterable:
        append_left(self, item)


def _take(self: Any, at: int) -> Any:
    if not self:
        raise IndexError("pop from an empty deque")
    return list.pop(self, at)


@stands_in_for(deque.pop)
def pop(self: Any, /) -> Any:
    return _take(self, -1)


@stands_in_for(deque.popleft)
def pop_left(self: Any, /) -> Any:
    return _take(self, 0)


@stands_in_for(deque.rotate)
def rotate(self: Any, steps: int = 1, /) -> None:
    items = _stored(self)
    cut = -steps % len(items) if items else 0
    list.__setitem__(self, slice(None), items[cut:] + items[:cut])


@stands_in_for(deque.insert)
def insert(self: Any, at: int, item: Any, /) -> None:
    if len(self) == self.maxlen:
        unsupported("inserting into a full deque")
    list.insert(self, at, item)


@stands_in_for(deque.copy, deque.__copy__)
def copy(self: Any, /) -> Any:
    return make_deque(self, self.maxlen)


@stands_in_for(deque.__iadd__)
def extend_in_place(self: Any, iterable: Any, /) -> Any:
    extend(self, iterable)
    return self


@stands_in_for(deque.__eq__)
def equals(self: Any, other: Any, /) -> Any:
    return _stored(self) == _stored(other) if isinstance(other, deque) else NotImplemented


@stands_in_for(deque.__ne__)
def differs(self: Any, other: Any, /) -> Any:
    return _stored(self) != _stored(other) if isinstance(other, deque) else NotImplemented
