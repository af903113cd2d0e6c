"""Parts of instructions that are simpler said in Python. The interpreter calls these by name."""

from collections.abc import Iterator
from typing import Any

from torchtrace._tracing.standins.intrinsics import MISSING, evaluate, unsupported

_MOST_ROWS = 256  # The guards fetch each one.
_MATCH_THEMSELVES = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


def search(container: Any, wanted: Any) -> bool:
    for item in container:  # noqa: SIM110
        if item is wanted or item == wanted:
            return True
    return False


def iterate_by_index(sequence: Any) -> Iterator[Any]:
    index = 0
    while True:
        try:
            item = sequence[index]
        except (IndexError, StopIteration):
            return
        yield item
        index += 1


def iterate_over_rows(array: Any, count: int) -> Iterator[Any]:
    if count > _MOST_ROWS:
        unsupported("a loop over a long array")
    for index in range(count):
        yield array[index]


def _unpack(kind: type, size: int, count: int) -> None:
    items = kind(dict.fromkeys(range(size)))
    exec(f"[{'_,' * count}] = items", {"items": items})


def raise_too_many(iterable: Any, count: int) -> None:
    """Whether the error tells the size of a built-in container depends on the Python, so ask it."""
    kind = type(iterable)
    if kind in (list, tuple, dict):
        evaluate(_unpack, kind, len(iterable), count)
    evaluate(_unpack, set, count + 1, count)


def mapping_to_dict(mapping: Any) -> dict[Any, Any]:
    if not hasattr(mapping, "keys"):
        unsupported("** of something that is not a mapping")
    return dict(mapping)


def pairs_to_dict(flat: tuple[Any, ...]) -> dict[Any, Any]:
    return {flat[index]: flat[index + 1] for index in range(0, len(flat), 2)}


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values = []
    for key in keys:
        values.append(subject.get(key, MISSING))
        if values[-1] is MISSING:
            return None
    return tuple(values)


def match_class(subject: Any, cls: type, names: tuple[str, ...], positional: int) -> tuple[Any, ...] | None:
    if not isinstance(subject, cls):
        return None
    values = []
    if positional == 1 and not hasattr(cls, "__match_args__") and issubclass(cls, _MATCH_THEMSELVES):
        values.append(subject)
    elif positional > len(getattr(cls, "__match_args__", ())):
        unsupported("too many positional patterns")
    elif positional:
        names = cls.__match_args__[:positional] + names  # type: ignore[attr-defined]
    for name in names:
        values.append(getattr(subject, name, MISSING))
        if values[-1] is MISSING:
            return None
    return tuple(values)


def serves_for(outer: Any, inner: Any, is_export: bool) -> bool:
    """Whether a function optimized with `inner` loses nothing as part of a graph for `outer`."""
    if not inner.has_built_in_backend and (outer is None or inner.backend != outer.backend):
        return False
    if inner.passes and (outer is None or inner.passes != outer.passes):
        return False
    return is_export or ((not inner.verify or outer.verify) and (not inner.nopython or outer.nopython))
