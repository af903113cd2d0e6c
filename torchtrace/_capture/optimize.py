"""The decorator."""

import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

from torch import nn

from torchtrace import _C
from torchtrace._backends.registry import Backend, lookup_backend
from torchtrace._backends.settings import fields_for
from torchtrace._base.control import becomes_method, refuse_class, require_callable
from torchtrace._capture import unused
from torchtrace._capture.methods import call_anything, plain_function, shown_for
from torchtrace._capture.module import PICKLE_VERSION, OptimizedModule, restore
from torchtrace._capture.options import Options, Pass
from torchtrace._tracing.rules import is_dynamo_wrapper

F = TypeVar("F", bound=Callable[..., Any])

_MISSING_PARENTHESES = (
    "optimize takes a backend, and returns the decorator: write @torchtrace.optimize() with parentheses, "
    "or torchtrace.optimize()(fn)"
)


class Optimizer:
    """What `optimize` returns: a decorator, and a context manager."""

    def __init__(self, options: Options, is_disabled: bool = False) -> None:
        self._options = options
        self._is_disabled = is_disabled or os.environ.get("TORCHTRACE_DISABLE") == "1"

    def __call__(self, target: F | None = None, /, *extras: object, **keywords: object) -> F:
        if isinstance(target, (staticmethod, classmethod)) and not (extras or keywords):
            return cast(F, type(target)(self(target.__func__)))
        if extras or keywords or not callable(target):
            given = "nothing" if target is None else f"an object of type {type(target).__name__}"
            raise TypeError(f"expected one function or module, not {given}. {_MISSING_PARENTHESES}")
        refuse_class(target, "torchtrace.optimize()")
        if self._is_disabled:
            return target
        optimized = with_options(target, self._options)
        unused.remember(cast(_C.Optimized, unwrap(optimized)[1]), target)
        return cast(F, optimized)

    def __enter__(self) -> None:
        if not self._is_disabled:
            _C.begin_capture(self._options)

    def __exit__(self, *exception: object) -> None:
        if not self._is_disabled:
            _C.end_capture(self._options)


def with_options(target: Callable[..., Any], options: Options) -> Callable[..., Any]:
    if isinstance(target, nn.Module):
        return OptimizedModule(target, options)
    return _optimize_callable(target, options)


def _optimize_callable(target: Callable[..., Any], options: Options) -> _C.Optimized:
    if isinstance(target, _C.Optimized):
        target = target.__wrapped__
    function: Any = target
    prefix: tuple[object, ...] = ()
    if isinstance(target, types.MethodType):
        function, prefix = plain_function(target.__func__), (target.__self__,)
        target = types.MethodType(function, target.__self__)
    owner = prefix[0] if prefix else target  # a bound method is made anew on each access
    if not isinstance(function, types.FunctionType) or is_dynamo_wrapper(function.__code__):
        function, prefix = call_anything, (target,)
    shown = inspect.unwrap(target.func if isinstance(target, functools.partial) else target)
    shown = getattr(shown, "__func__", shown)
    shown = shown if inspect.isfunction(shown) else function
    if function in (nn.Module._call_impl, nn.Module._wrapped_call_impl) and prefix:  # as in Module.compile
        shown = shown_for(cast(nn.Module, prefix[0]))
    optimized = _C.Optimized(function, prefix, shown, owner, options, becomes_method(target))
    functools.update_wrapper(optimized, target, updated=("__dict__",) if function is target else ())
    return optimized


def unwrap(fn: Callable[..., Any]) -> tuple[Callable[..., Any], _C.Optimized | None]:
    """The original of `fn`, and what captures a call of `fn`, if anything does.

    A module whose `forward` is optimized, by decorator or by assignment, is its own original.
    """
    if isinstance(fn, OptimizedModule):
        return fn.__wrapped__, fn.__call__
    if isinstance(fn, _C.Optimized):
        return fn.__wrapped__, fn
    if isinstance(fn, types.MethodType) and isinstance(fn.__func__, _C.Optimized):
        return types.MethodType(fn.__func__.__wrapped__, fn.__self__), fn.__func__
    if isinstance(fn, nn.Module) and (forward := getattr(fn, "forward", None)) is not None:
        return fn, unwrap(forward)[1]
    return fn, None


def unbound(optimized: _C.Optimized) -> _C.Optimized:
    """Its `__func__`, if it was made from a bound method. A scheduler binds that of `step` anew."""
    method = vars(optimized).get("__wrapped__")
    if not isinstance(method, types.MethodType):
        raise AttributeError("only an optimized method has a __func__")
    return _optimize_callable(method.__func__, optimized._options)


def reduce_optimized(optimized: _C.Optimized) -> object:
    """Its `__reduce__`. A decorated function goes by name, as any function does."""
    own = vars(optimized)
    named: object = sys.modules.get(own.get("__module__", ""))
    for part in own.get("__qualname__", "").split("."):
        named = getattr(named, part, None)
    if named is optimized:
        return own["__qualname__"]
    target = optimized.__wrapped__
    inherited = {*functools.WRAPPER_ASSIGNMENTS, "__wrapped__"}
    inherited.update(key for key, value in getattr(target, "__dict__", {}).items() if own.get(key) is value)
    attributes = {key: value for key, value in own.items() if key not in inherited}
    if isinstance(named, _C.Optimized) and named.__wrapped__ is target:
        target = named  # which has taken the name by which pickle would find the function
    return restore, (PICKLE_VERSION, target, optimized._options.to_stored()), attributes or None


def _can_be_backend(candidate: object) -> bool:
    """False only for a Python function that is sure to refuse a graph and its example inputs."""
    function, count = (candidate.__func__, 3) if isinstance(candidate, types.MethodType) else (candidate, 2)
    if not isinstance(function, types.FunctionType):
        return not isinstance(candidate, (nn.Module, classmethod))
    code = function.__code__
    has_room = code.co_argcount >= count or bool(code.co_flags & inspect.CO_VARARGS)
    return has_room and code.co_argcount - len(function.__defaults__ or ()) <= count


def optimize(
    backend: str | Backend = "native",
    *,
    nopython: bool = False,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    passes: Iterable[Pass] = (),
    verify: bool = False,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    disable: bool = False,
) -> Optimizer:
    """Capture a function or module as graphs, and run those through `backend`.

    The result does what the original does. What can't be captured runs in CPython, unless `nopython`
    (or its alias `fullgraph`) asks for a `GraphBreakError` instead. With `dynamic=None`, a size or
    number that is seen to change becomes general; `True` starts that way, and `False` compiles for each
    value. `passes` edit each graph, in order, before the backend gets it. `verify=True` runs each new graph
    on copies of its inputs, and raises `BackendError` if the passes and backend have changed a result.
    `options={"cuda_graphs": False}` has `"native"` launch each kernel by itself on a GPU, and
    `options={"freezing": True}` lets it keep packed copies of weights. Other backends get `mode` and
    `options` as they do from `torch.compile`. With `disable=True` the result is the original.

        @torchtrace.optimize("native")
        def scale(x, gain):
            return x.cos() * gain

        model = torchtrace.optimize()(model)

        with torchtrace.optimize("eager"):
            train_step(batch)
    """
    if not _can_be_backend(backend):
        raise TypeError(f"{_MISSING_PARENTHESES}. A backend is called as backend(gm, example_inputs)")
    resolved = lookup_backend(backend) if isinstance(backend, str) else backend
    require_callable(resolved, "optimize")
    if dynamic is not None and not isinstance(dynamic, bool):
        raise TypeError(f"dynamic must be None, True or False, not {dynamic!r}")
    if callable(passes) or isinstance(passes, str) or not isinstance(passes, Iterable):
        raise TypeError(f"passes must be a sequence of callables, as in passes=[my_pass], not {passes!r:.80}")
    steps = tuple(passes)
    for step in steps:
        require_callable(step, "passes")
    fields = fields_for(resolved, mode, options)
    return Optimizer(
        Options(resolved, bool(nopython or fullgraph), dynamic, steps, bool(verify), **fields), disable
    )
