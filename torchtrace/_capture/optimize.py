"""The decorator."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

from torch import nn

from torchtrace import _C
from torchtrace._backends import Backend
from torchtrace._backends.registry import lookup_backend
from torchtrace._backends.settings import fields_for
from torchtrace._base.control import refuse_class, require_callable
from torchtrace._capture.module import PICKLE_VERSION, is_switched_off, optimized_for_user, restore
from torchtrace._capture.options import Options, Pass

F = TypeVar("F", bound=Callable[..., Any])

_MISSING_PARENTHESES = (
    "optimize takes a backend, and returns the decorator: write @torchtrace.optimize() with parentheses, "
    "or torchtrace.optimize()(fn)"
)


class Optimizer:
    """What `optimize` returns: a decorator, and a context manager."""

    def __init__(self, options: Options, is_disabled: bool = False) -> None:
        self._options = options
        self._is_disabled = is_disabled or is_switched_off()

    def __call__(self, target: F | None = None, /, *extras: object, **keywords: object) -> F:
        if isinstance(target, (staticmethod, classmethod)) and not (extras or keywords):
            return cast(F, type(target)(self(target.__func__)))
        if extras or keywords or not callable(target):
            given = "nothing" if target is None else f"an object of type {type(target).__name__}"
            raise TypeError(f"expected one function or module, not {given}. {_MISSING_PARENTHESES}")
        refuse_class(target, "torchtrace.optimize()")
        return target if self._is_disabled else cast(F, optimized_for_user(target, self._options))

    def __enter__(self) -> None:
        if not self._is_disabled:
            _C.begin_capture(self._options)

    def __exit__(self, *exception: object) -> None:
        if not self._is_disabled:
            _C.end_capture(self._options)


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
