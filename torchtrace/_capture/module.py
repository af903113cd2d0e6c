"""Optimized modules, and the way from any target to its optimized form and back."""

import inspect
import os
import types
import weakref
from collections.abc import Callable
from typing import Any, cast

from torch import nn

from torchtrace import _C
from torchtrace._base.errors import require_known_format
from torchtrace._capture import unused
from torchtrace._capture.callables import optimize_callable
from torchtrace._capture.methods import call_anything, reaching, shown_for
from torchtrace._capture.options import Options
from torchtrace._capture.twin import Twin, original_of

PICKLE_VERSION = 2


class _Forward:
    """An optimized module's `forward`. Its class has the original's, which is where torch.fx looks."""

    def __init__(self, original: type[nn.Module]) -> None:
        self._original = weakref.ref(original)

    def __get__(self, twin: "OptimizedModule | None", kind: type) -> Any:
        if twin is None:
            return cast(Any, self._original()).forward
        return with_options(twin.__wrapped__.forward, twin.__call__._options)

    def __set__(self, twin: "OptimizedModule", value: Any) -> None:
        twin.__wrapped__.forward = value


_twin_classes: weakref.WeakKeyDictionary[type, type] = weakref.WeakKeyDictionary()


class OptimizedModule(Twin):
    """Calls the original under capture."""

    __slots__ = ("_orig_mod",)
    __call__: _C.Optimized

    def __new__(cls, module: nn.Module, options: Options) -> "OptimizedModule":
        kind = type(original_of(module))
        if kind not in _twin_classes:
            members = {"__slots__": (), "__module__": __name__, "forward": _Forward(kind)}
            _twin_classes[kind] = type(OptimizedModule.__name__, (OptimizedModule,), members)
        return object.__new__(_twin_classes[kind])

    def __init__(self, module: nn.Module, options: Options) -> None:
        original = module.__wrapped__ if isinstance(module, OptimizedModule) else module
        call = type(original).__call__
        function = call if inspect.isfunction(call) else call_anything
        optimized = _C.Optimized(function, (original,), shown_for(original), original, options, False)
        super().__init__(original, optimized)

    def __getattr__(self, name: str) -> Any:
        return reaching(super().__getattr__(name), self.__wrapped__, self.__call__._options)

    def __repr__(self) -> str:
        return f"Optimized({self.__wrapped__!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        stored = PICKLE_VERSION, self.__wrapped__, self.__call__._options.to_stored()
        return restore, (*stored, True) if hasattr(self, "_orig_mod") else stored


def with_original_name(twin: OptimizedModule) -> OptimizedModule:
    """Programs for torch.compile use `_orig_mod`. But libraries read much into it, so `optimize` has none."""
    object.__setattr__(twin, "_orig_mod", twin.__wrapped__)
    return twin


def with_options(target: Callable[..., Any], options: Options) -> Callable[..., Any]:
    if isinstance(target, nn.Module):
        return OptimizedModule(target, options)
    return optimize_callable(target, options)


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


def optimized_for_user(target: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """A report says so if it never runs."""
    optimized = with_options(target, options)
    unused.remember(cast(_C.Optimized, unwrap(optimized)[1]), target)
    return optimized


def is_switched_off() -> bool:
    return os.environ.get("TORCHTRACE_DISABLE") == "1"


def restore(
    version: int, target: Callable[..., Any], options: dict[str, Any], has_original_name: bool = False
) -> Callable[..., Any]:
    """What the pickle of an optimized module or callable calls."""
    require_known_format(version, PICKLE_VERSION, "module" if isinstance(target, nn.Module) else "function")
    restored = target if is_switched_off() else optimized_for_user(target, Options.from_stored(options))
    return (
        with_original_name(restored)
        if has_original_name and isinstance(restored, OptimizedModule)
        else restored
    )


restore.__module__ = "torchtrace._module"  # pickles name it
