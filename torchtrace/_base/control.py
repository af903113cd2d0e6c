"""Switches for what is captured and logged."""

import functools
import inspect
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


def _own_functions(fn: Any) -> tuple[object, ...]:
    """The one that a call of `fn` starts in, and those under its decorators."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    if not inspect.isroutine(fn):
        fn = fn.forward if isinstance(fn, torch.nn.Module) else type(fn).__call__
    found = [getattr(fn, "__func__", fn)]
    inspect.unwrap(found[0], stop=lambda wrapper: found.append(cast(Any, wrapper).__wrapped__))
    return tuple(found)


def disabled_function(fn: Callable[P, R], recursive: bool = True) -> Callable[P, R]:
    """The tracer knows the result by its code."""
    call = _C.call_disabled if recursive else functools.partial(_C.call_skipping, _own_functions(fn))

    @functools.wraps(fn, updated=())
    def disabled(*args: P.args, **kwargs: P.kwargs) -> R:
        return call(fn, args, kwargs)

    return disabled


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


def mark_dynamic(
    tensor: torch.Tensor, dim: int | Sequence[int], *, min: int | None = None, max: int | None = None
) -> None:
    """Compile for any size of this dimension from the first call on, unless it is 0 or 1.

    The graph may count on `min` and `max`. A later size outside them gets another graph.

        torchtrace.mark_dynamic(batch, 0, max=64)
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"mark_dynamic takes a tensor, not {type(tensor).__name__}")
    try:
        dims = [operator.index(one) for one in (dim if isinstance(dim, Iterable) else [dim])]
    except TypeError:
        raise TypeError(f"mark_dynamic: dim must be an int or a sequence of ints, not {dim!r:.80}") from None
    if not all(bound is None or type(bound) is int for bound in (min, max)):
        raise TypeError(f"mark_dynamic: min and max must be ints, not {min!r:.80} and {max!r:.80}")
    for one in dims:
        if not -tensor.dim() <= one < tensor.dim():
            raise IndexError(f"mark_dynamic: a tensor of shape {tuple(tensor.shape)} has no dimension {one}")
        size = tensor.size(one)
        if (min is not None and size < min) or (max is not None and size > max):
            raise ValueError(
                f"mark_dynamic: dimension {one} has size {size}, which is outside min={min}, max={max}"
            )
    for one in dims:
        vars(tensor).setdefault("_dynamo_dynamic_indices", set()).add(one % tensor.dim())
        if (min, max) != (None, None):
            vars(tensor).setdefault("_dynamic_ranges", {})[one % tensor.dim()] = min, max


def set_logs(topics: str) -> None:
    """Log these topics and no others, as `TORCHTRACE_LOGS` does.

    torchtrace.set_logs("stubs,guards")
    """
    if not isinstance(topics, str):
        raise TypeError(f"set_logs takes a string such as 'stubs,guards', not {topics!r}")
    _C.set_logs(topics)
