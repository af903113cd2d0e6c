"""Switches for what is captured and logged."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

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


def disable(fn: Callable[P, R]) -> Callable[P, R]:
    """Keep `fn`, and all that it calls, out of capture. A call to it breaks the graph.

    @torchtrace.disable
    def plot(x): ...
    """
    require_callable(fn, "disable")

    @functools.wraps(fn, updated=())
    def disabled(*args: P.args, **kwargs: P.kwargs) -> R:
        return _C.call_disabled(fn, args, kwargs)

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


def mark_dynamic(tensor: torch.Tensor, dim: int | Sequence[int]) -> None:
    """Compile for any size of this dimension from the first call on, unless it is 0 or 1.

    torchtrace.mark_dynamic(batch, 0)
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"mark_dynamic takes a tensor, not {type(tensor).__name__}")
    for one in [dim] if isinstance(dim, int) else dim:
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
