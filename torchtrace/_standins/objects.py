"""Small objects written in C, and the part of pickling that the copy module uses."""

import copyreg
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

from torchtrace._standins.intrinsics import evaluate, read, stands_in_for, unsupported


@stands_in_for(types.SimpleNamespace.__init__)
def init_namespace(self: Any, /, **attributes: Any) -> None:
    vars(self).update(attributes)


@stands_in_for(functools.partial)
def nested_partial(inner: Any, /, *args: Any, **keywords: Any) -> Any:
    return functools.partial(inner.func, *inner.args, *args, **{**inner.keywords, **keywords})


@stands_in_for(functools.cached_property.__get__)
def get_cached(self: Any, instance: Any, owner: type | None = None) -> Any:
    """It is written in Python, but before 3.12 it takes a lock, which a trace can't."""
    if instance is None:
        return self
    if self.attrname not in vars(instance):
        vars(instance)[self.attrname] = self.func(instance)
    return vars(instance)[self.attrname]


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


@stands_in_for(operator.itemgetter)
def item_getter(first: Any, /, *others: Any) -> Callable[[Any], Any]:
    return lambda container: _one_or_all([container[key] for key in (first, *others)])


@stands_in_for(operator.attrgetter)
def attribute_getter(first: str, /, *others: str) -> Callable[[Any], Any]:
    paths = [path.split(".") for path in (first, *others)]
    return lambda owner: _one_or_all([functools.reduce(getattr, path, owner) for path in paths])


@stands_in_for(operator.itemgetter.__call__, operator.attrgetter.__call__)
def call_getter(self: Any, target: Any, /) -> Any:
    cls, args = read(type(self).__reduce__, self)
    return cls(*args)(target)


@stands_in_for(operator.methodcaller)
def method_caller(name: str, /, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    return lambda owner: getattr(owner, name)(*args, **kwargs)


@stands_in_for(operator.iadd)
def add_in_place(left: Any, right: Any, /) -> Any:
    left += right
    return left


@stands_in_for(operator.imul)
def multiply_in_place(left: Any, right: Any, /) -> Any:
    left *= right
    return left


@stands_in_for(operator.abs)
def absolute(value: Any, /) -> Any:
    return abs(value)


def _is_all_in_its_dict(cls: type) -> bool:
    """Whether instances have no state but their __dict__, and leave pickling to `object`."""
    return all(
        base is object
        or (base.__flags__ & (1 << 9) and not vars(base).get("__slots__") and "__new__" not in vars(base))
        for base in cls.__mro__
    )


@stands_in_for(object.__getstate__)
def get_state(self: Any, /) -> Any:
    if not evaluate(_is_all_in_its_dict, type(self)):
        unsupported("copying an object with slots")
    return dict(vars(self)) or None


@stands_in_for(object.__reduce_ex__)
def reduce_ex(self: Any, protocol: int, /) -> Any:
    cls: Any = type(self)
    if cls.__reduce__ is not object.__reduce__:
        return self.__reduce__()
    if (
        protocol < 2
        or hasattr(cls, "__getnewargs__")
        or hasattr(cls, "__getnewargs_ex__")
        or not evaluate(_is_all_in_its_dict, cls)
    ):
        unsupported("copying this kind of object")
    return copyreg.__newobj__, (cls,), self.__getstate__(), None, None  # type: ignore[attr-defined]
