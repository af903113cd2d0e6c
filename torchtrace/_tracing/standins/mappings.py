"""Methods of dict, its subclasses in C, its views and mappingproxy.

dict's methods go straight to the storage, whatever a subclass overrides. OrderedDict's use the overrides.
"""

import collections
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

from torchtrace._tracing.standins.intrinsics import (
    MISSING,
    DefaultDict,
    Items,
    Keys,
    OrderedDict,
    OrderedItems,
    OrderedKeys,
    OrderedValues,
    Values,
    methods,
    stands_in_for,
    underlying,
    unsupported,
)


def _pairs(source: Any, is_ordered: bool) -> Iterator[tuple[Any, Any]]:
    reads_storage = not is_ordered and isinstance(source, dict) and type(source).__iter__ is dict.__iter__
    if type(source) is dict or reads_storage:
        yield from [*dict.items(source)]
    elif hasattr(source, "keys"):
        for key in source.keys() if is_ordered else [*source.keys()]:
            yield key, source[key]
    else:
        for pair in source.items() if is_ordered and hasattr(source, "items") else source:
            if len(items := [*pair]) != 2:
                unsupported("a dict from something other than pairs")
            yield items[0], items[1]


def _store_all(self: Any, source: Any, keywords: dict[str, Any], *, is_ordered: bool) -> None:
    store: Callable[..., None] = operator.setitem if is_ordered else dict.__setitem__
    if source is not MISSING:
        for key, value in _pairs(source, is_ordered):
            store(self, key, value)
    for key, value in keywords.items():
        store(self, key, value)


@stands_in_for(dict.update, dict.__init__)
def update(self: Any, source: Any = MISSING, /, **keywords: Any) -> None:
    _store_all(self, source, keywords, is_ordered=False)


@stands_in_for(OrderedDict.update, OrderedDict.__init__)
def update_ordered(self: Any, source: Any = MISSING, /, **keywords: Any) -> None:
    _store_all(self, source, keywords, is_ordered=True)


@stands_in_for(DefaultDict.__init__)
def init_default(self: Any, factory: Any = None, source: Any = MISSING, /, **keywords: Any) -> None:
    if factory is not None and not callable(factory):
        unsupported("a default_factory that is not callable")
    self.default_factory = factory
    update(self, source, **keywords)


@stands_in_for(DefaultDict.__missing__)
def missing(self: Any, key: Any, /) -> Any:
    if self.default_factory is None:
        raise KeyError(key)
    self[key] = value = self.default_factory()
    return value


@stands_in_for(dict.pop)
def pop(self: Any, key: Any, default: Any = MISSING, /) -> Any:
    value = dict.get(self, key, MISSING)
    if value is not MISSING:
        dict.__delitem__(self, key)
        return value
    if default is MISSING:
        raise KeyError(key)
    return default


@stands_in_for(OrderedDict.pop)
def pop_ordered(self: Any, /, key: Any, default: Any = MISSING) -> Any:
    return pop(self, key, default)


def _pop_at(self: Any, position: int, complaint: str) -> tuple[Any, Any]:
    if not dict.__len__(self):
        raise KeyError(complaint)
    key = [*dict.keys(self)][position]
    return key, pop(self, key)


@stands_in_for(dict.popitem)
def pop_item(self: Any, /) -> tuple[Any, Any]:
    return _pop_at(self, -1, "popitem(): dictionary is empty")


@stands_in_for(OrderedDict.popitem)
def pop_item_ordered(self: Any, /, last: bool = True) -> tuple[Any, Any]:
    return _pop_at(self, -1 if last else 0, "dictionary is empty")


@stands_in_for(dict.setdefault)
def set_default(self: Any, key: Any, default: Any = None, /) -> Any:
    if not dict.__contains__(self, key):
        dict.__setitem__(self, key, default)
    return dict.get(self, key)


@stands_in_for(OrderedDict.setdefault)
def set_default_ordered(self: Any, /, key: Any, default: Any = None) -> Any:
    if key in self:
        return self[key]
    self[key] = default
    return default


@stands_in_for(OrderedDict.move_to_end)
def move_to_end(self: Any, /, key: Any, last: bool = True) -> None:
    if not dict.__contains__(self, key):
        raise KeyError(key)
    wanted = {key: None}  # which compares keys as a dict does
    if [*dict.keys(self)][-1 if last else 0] in wanted:
        return
    for moved in [key] if last else [other for other in dict.keys(self) if other not in wanted]:
        dict.__setitem__(self, moved, pop(self, moved))


@stands_in_for(*methods("clear", dict, OrderedDict))
def clear(self: Any, /) -> None:
    for key in [*dict.keys(self)]:
        dict.__delitem__(self, key)


@stands_in_for(dict.copy)
def copy(self: Any, /) -> dict[Any, Any]:
    return dict(self)


@stands_in_for(OrderedDict.copy)
def copy_ordered(self: Any, /) -> Any:
    made = type(self)()
    for key in dict.keys(self):
        made[key] = self[key]
    return made


@stands_in_for(DefaultDict.copy, DefaultDict.__copy__)
def copy_default(self: Any, /) -> Any:
    return type(self)(self.default_factory, self)


@stands_in_for(*methods("fromkeys", dict))
def from_keys(cls: type, iterable: Any, value: Any = None, /) -> Any:
    made = cls()
    for key in iterable:
        made[key] = value
    return made


@stands_in_for(*methods("fromkeys", OrderedDict))
def from_keys_ordered(cls: type, /, iterable: Any, value: Any = None) -> Any:
    return from_keys(cls, iterable, value)


@stands_in_for(dict.__or__)
def union(self: Any, other: Any, /) -> Any:
    return {**self, **other} if isinstance(other, dict) else NotImplemented


@stands_in_for(dict.__ror__)
def union_reflected(self: Any, other: Any, /) -> Any:
    return {**other, **self} if isinstance(other, dict) else NotImplemented


@stands_in_for(OrderedDict.__or__)
def union_ordered(self: Any, other: Any, /) -> Any:
    return update_in_place(type(self)(self), other) if isinstance(other, dict) else NotImplemented


@stands_in_for(DefaultDict.__or__)
def union_default(self: Any, other: Any, /) -> Any:
    return update_in_place(copy_default(self), other) if isinstance(other, dict) else NotImplemented


@stands_in_for(*methods("__ior__", dict, OrderedDict))
def update_in_place(self: Any, other: Any, /) -> Any:
    (update_ordered if isinstance(self, OrderedDict) else update)(self, other)
    return self


def _has_item(mapping: Any, key: Any, value: Any) -> bool:
    found = dict.get(mapping, key, MISSING)
    return found is not MISSING and bool(found is value or value == found)


@stands_in_for(*methods("__eq__", dict, OrderedDict))
def equals(self: Any, other: Any, /) -> Any:
    if not isinstance(other, dict):
        return NotImplemented
    if dict.__len__(self) != dict.__len__(other):
        return False
    if (
        isinstance(self, OrderedDict)
        and isinstance(other, OrderedDict)
        and [*dict.keys(self)] != [*dict.keys(other)]
    ):
        return False
    return all(_has_item(other, key, value) for key, value in dict.items(self))


@stands_in_for(*methods("__ne__", dict, OrderedDict))
def differs(self: Any, other: Any, /) -> Any:
    return not equals(self, other) if isinstance(other, dict) else NotImplemented


def _backwards(mapping: Any, make: Any) -> Any:
    keys = [*dict.keys(mapping)]
    # The forward iterator breaks the graph if the keys change.
    return (make(keys[-1], dict.__getitem__(mapping, keys.pop())) for _ in dict.keys(mapping))


@stands_in_for(*methods("__reversed__", dict, OrderedDict))
def keys_backwards(self: Any, /) -> Any:
    return _backwards(self, lambda key, _: key)


@stands_in_for(*methods("__reversed__", Keys, OrderedKeys))
def view_of_keys_backwards(self: Any, /) -> Any:
    return keys_backwards(underlying(self))


@stands_in_for(*methods("__reversed__", Values, OrderedValues))
def values_backwards(self: Any, /) -> Any:
    return _backwards(underlying(self), lambda _, value: value)


@stands_in_for(*methods("__reversed__", Items, OrderedItems))
def items_backwards(self: Any, /) -> Any:
    return _backwards(underlying(self), lambda key, value: (key, value))


@stands_in_for(collections._count_elements)  # type: ignore[attr-defined]
def count_elements(counts: Any, iterable: Any, /) -> None:
    for item in iterable:
        counts[item] = counts.get(item, 0) + 1


@stands_in_for(*methods("__contains__", Keys))
def keys_contain(self: Any, key: Any, /) -> bool:
    return dict.__contains__(underlying(self), key)


@stands_in_for(*methods("__contains__", Items))
def items_contain(self: Any, pair: Any, /) -> bool:
    return isinstance(pair, tuple) and len(pair) == 2 and _has_item(underlying(self), pair[0], pair[1])


def _stand_in_for_set_operator(name: str) -> None:
    is_comparison = name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")

    @stands_in_for(*methods(name, Keys, Items))
    def as_sets(self: Any, other: Any, /) -> Any:
        if is_comparison and not isinstance(other, (set, frozenset, Keys, Items)):
            return NotImplemented
        if name in ("__eq__", "__ne__"):  # an item's value need not be hashable
            return (len(self) == len(other) and all(each in other for each in self)) == (name == "__eq__")
        if name == "__sub__":  # in place, which gives another order
            left = set(underlying(self) if type(self) is Keys and type(underlying(self)) is dict else self)
            left.difference_update(other)
            return left
        return getattr(set(self), name)(set(other))


def _stand_in_for_proxy_method(name: str) -> None:
    @stands_in_for(*methods(name, types.MappingProxyType))
    def forwarded(self: Any, /, *args: Any) -> Any:
        return getattr(underlying(self), name)(*args)


for _name in ("and", "rand", "or", "ror", "sub", "rsub", "xor", "rxor", "eq", "ne", "lt", "le", "gt", "ge"):
    _stand_in_for_set_operator(f"__{_name}__")
_stand_in_for_set_operator("isdisjoint")
for _name in (
    "__getitem__",
    "__contains__",
    "__len__",
    "__iter__",
    "__reversed__",
    "get",
    "keys",
    "values",
    "items",
    "copy",
):
    _stand_in_for_proxy_method(_name)
