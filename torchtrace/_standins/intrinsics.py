"""What stand-ins are built from: functions that the tracer implements, and types that have no public name."""

import collections
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

STAND_INS: dict[object, Callable[..., Any]] = {}
MISSING: Any = object()

Dict: Any = dict
OrderedDict: Any = collections.OrderedDict
Keys, Values, Items = type(Dict().keys()), type(Dict().values()), type(Dict().items())
OrderedKeys, OrderedValues = type(OrderedDict().keys()), type(OrderedDict().values())
OrderedItems = type(OrderedDict().items())
ListIterator, TupleIterator, RangeIterator = type(iter([0])), type(iter((0,))), type(iter(range(0)))
InstanceMethod = type(vars(torch._C.Graph)["inputs"])


def stands_in_for(*originals: object) -> Callable[[F], F]:
    def register(stand_in: F) -> F:
        STAND_INS.update(dict.fromkeys(originals, stand_in))
        return stand_in

    return register


def methods(name: str, *types: type) -> list[object]:
    """The descriptors of that name that the types hold themselves."""
    return [vars(cls)[name] for cls in types if name in vars(cls)]


def unsupported(what: str) -> NoReturn:
    """Break the graph."""
    raise NotImplementedError(what)


def evaluate(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the real function while tracing. The arguments must be plain data."""
    raise NotImplementedError


def read(function: Callable[..., Any], outside: Any, /) -> Any:
    """Call the real function on an outside object, now and in the guards."""
    raise NotImplementedError


def is_constant(value: Any) -> bool:
    raise NotImplementedError


def underlying(view: Any) -> Any:
    """The mapping behind a dict view or a mappingproxy."""
    raise NotImplementedError


def empty_deque(maxlen: int | None) -> Any:
    raise NotImplementedError
