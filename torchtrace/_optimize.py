"""The decorator."""

import functools
import inspect
import os
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from torch import nn

from torchtrace import _C
from torchtrace._backends import Backend, lookup_backend
from torchtrace._control import require_callable
from torchtrace._module import OptimizedModule, call_anything
from torchtrace._pipeline import Options, Pass
from torchtrace._rules import is_dynamo_wrapper

F = TypeVar("F", bound=Callable[..., Any])

_MISSING_PARENTHESES = (
    "optimize takes a backend, and returns the decorator: write @torchtrace.optimize() with parentheses, "
    "or torchtrace.optimize()(fn)"
)


class Optimizer:
    """What `optimize` returns: a decorator, and a context manager."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._is_disabled = os.environ.get("TORCHTRACE_DISABLE") == "1"

    def __call__(self, target: F | None = None, /, *extras: object, **keywords: object) -> F:
        if extras or keywords or not callable(target):
            given = "nothing" if target is None else f"an object of type {type(target).__name__}"
            raise TypeError(f"expected one function or module, not {given}. {_MISSING_PARENTHESES}")
        if self._is_disabled:
            return target
        if isinstance(target, nn.Module):
            return cast(F, OptimizedModule(target, self._options))
        return cast(F, _optimize_callable(target, self._options))

    def __enter__(self) -> None:
        if not self._is_disabled:
            _C.begin_capture(self._options)

    def __exit__(self, *exception: object) -> None:
        if not self._is_disabled:
            _C.end_capture(self._options)


def _optimize_callable(target: Callable[..., Any], options: Options) -> _C.Optimized:
    if isinstance(target, _C.Optimized):
        target = target.__wrapped__
    function: object = target
    prefix: tuple[object, ...] = ()
    if isinstance(target, types.MethodType):
        function, prefix = target.__func__, (target.__self__,)
    owner = prefix[0] if prefix else target  # a bound method is made anew on each access
    if not isinstance(function, types.FunctionType) or is_dynamo_wrapper(function.__code__):
        function, prefix = call_anything, (target,)
    shown = inspect.unwrap(target.func if isinstance(target, functools.partial) else target)
    shown = getattr(shown, "__func__", shown)
    binds = hasattr(type(target), "__get__") and not isinstance(target, (types.MethodType, staticmethod))
    optimized = _C.Optimized(
        function, prefix, shown if inspect.isfunction(shown) else function, owner, options, binds
    )
    functools.update_wrapper(optimized, target, updated=("__dict__",) if function is target else ())
    return optimized


def reduce_optimized(optimized: _C.Optimized) -> object:
    return optimized.__qualname__


def optimize(
    backend: str | Backend = "native",
    *,
    nopython: bool = False,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    passes: Iterable[Pass] = (),
    verify: bool = False,
) -> Optimizer:
    """Capture a function or module as graphs, and run those through `backend`.

    The result does what the original does. What can't be captured runs in CPython, unless `nopython`
    (or its alias `fullgraph`) asks for a `GraphBreakError` instead. With `dynamic=None`, a size or
    number that is seen to change becomes general; `True` starts that way, and `False` compiles for each
    value. `passes` edit each graph, in order, before the backend gets it. `verify=True` runs each new graph
    on copies of its inputs, and raises `BackendError` if the passes and backend have changed a result.

        @torchtrace.optimize("native")
        def scale(x, gain):
            return x.cos() * gain

        model = torchtrace.optimize()(model)

        with torchtrace.optimize("eager"):
            train_step(batch)
    """
    if isinstance(backend, nn.Module):
        raise TypeError(_MISSING_PARENTHESES)
    resolved = lookup_backend(backend) if isinstance(backend, str) else backend
    require_callable(resolved, "optimize")
    if dynamic is not None and not isinstance(dynamic, bool):
        raise TypeError(f"dynamic must be None, True or False, not {dynamic!r}")
    if callable(passes):
        raise TypeError("passes must be a sequence of callables: write passes=[my_pass]")
    steps = tuple(passes)
    for step in steps:
        require_callable(step, "passes")
    return Optimizer(Options(resolved, bool(nopython or fullgraph), dynamic, steps, bool(verify)))
