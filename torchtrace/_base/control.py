"""Switches for what is captured and logged."""

import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch

from torchtrace import _C

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

# By id, since a callable need not be hashable. An entry goes when its callable does.
allowed_in_graph: dict[int, object] = {}


def require_callable(value: object, taker: str) -> None:
    if not callable(value):
        raise TypeError(f"{taker} takes something callable, not {type(value).__name__}: {value!r:.80}")


def require_keywords(kwargs: object, taker: str) -> None:
    if kwargs is not None and not (
        isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)
    ):
        raise TypeError(f"{taker}: kwargs must be a dict from names to arguments, not {kwargs!r:.80}")


def refuse_class(value: object, taker: str) -> None:
    """What came back would be no class, so `isinstance` and subclasses would fail on it."""
    if isinstance(value, type):
        raise TypeError(
            f"{taker} takes a function or an instance, not the class {value.__name__}: "
            f"write {taker}({value.__name__}(...)), or put @{taker} on a method such as forward"
        )


def becomes_method(target: object) -> bool:
    """Whether it takes the instance as its first argument when it is a class attribute."""
    if isinstance(target, _C.Optimized):
        return target._binds
    if isinstance(target, functools.partial):
        return sys.version_info >= (3, 14)
    return hasattr(type(target), "__get__") and not isinstance(target, types.MethodType)


def disabled_function(fn: Callable[P, R]) -> Callable[P, R]:
    """The tracer knows the result by its code."""

    @functools.wraps(fn, updated=())
    def disabled(*args: P.args, **kwargs: P.kwargs) -> R:
        return _C.call_disabled(fn, args, kwargs)

    return disabled


class _DisabledCallable:
    """Unlike a closure, it is copied and pickled with what it calls, such as the object of a bound method."""

    __wrapped__: Callable[..., Any]

    def __init__(self, target: Callable[..., Any]) -> None:
        functools.update_wrapper(self, target, updated=())

    @disabled_function
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return disable, (self.__wrapped__,)


def disable(fn: F) -> F:
    """Keep `fn`, and all that it calls, out of capture. A call to it breaks the graph.

    For a module, the result is a module that shares all its state with the original.

        @torchtrace.disable
        def plot(x): ...

        model.head = torchtrace.disable(model.head)
    """
    if isinstance(fn, (staticmethod, classmethod)):
        return cast(F, type(fn)(disable(fn.__func__)))
    require_callable(fn, "disable")
    refuse_class(fn, "torchtrace.disable")
    if isinstance(fn, torch.nn.Module):
        from torchtrace._capture.module import DisabledModule  # it imports this module

        return cast(F, DisabledModule(fn))
    return cast(F, disabled_function(fn) if becomes_method(fn) else _DisabledCallable(fn))


disable.__module__ = "torchtrace"  # pickles name it


def graph_break() -> None:
    """End the graph here and start another. Outside capture it does nothing.

    x = x.sin()
    torchtrace.graph_break()
    """


def allow_in_graph(fn: F) -> F:
    """Put calls to `fn` in the graph whole. It must compute tensors from its arguments, and do nothing else.

    @torchtrace.allow_in_graph
    def softsign(x):
        return x / (1 + x.abs())
    """
    require_callable(fn, "allow_in_graph")
    try:
        allowed_in_graph[id(fn)] = weakref.finalize(fn, allowed_in_graph.pop, id(fn), None)
    except TypeError:
        allowed_in_graph[id(fn)] = fn
    return fn


def mark_dynamic(tensor: torch.Tensor, dim: int | Sequence[int]) -> None:
    """Compile for any size of this dimension from the first call on, unless it is 0 or 1.

    torchtrace.mark_dynamic(batch, 0)
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"mark_dynamic takes a tensor, not {type(tensor).__name__}")
    try:
        dims = [operator.index(one) for one in (dim if isinstance(dim, Iterable) else [dim])]
    except TypeError:
        raise TypeError(f"mark_dynamic: dim must be an int or a sequence of ints, not {dim!r:.80}") from None
    for one in dims:
        if not -tensor.dim() <= one < tensor.dim():
            raise IndexError(f"mark_dynamic: a tensor of shape {tuple(tensor.shape)} has no dimension {one}")
        vars(tensor).setdefault("_dynamo_dynamic_indices", set()).add(one % tensor.dim())


def reset() -> None:
    """Drop all caches and stubs, and number stubs from 1 again.

    torchtrace.reset()
    """
    _C.reset()


def set_logs(topics: str) -> None:
    """Log these topics and no others, as `TORCHTRACE_LOGS` does.

    torchtrace.set_logs("stubs,guards")
    """
    if not isinstance(topics, str):
        raise TypeError(f"set_logs takes a string such as 'stubs,guards', not {topics!r}")
    _C.set_logs(topics)
