"""`disable`, and what it makes of functions, modules and other callables."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch import nn

from torchtrace._base.control import becomes_method, disabled_function, refuse_class, require_callable
from torchtrace._capture.twin import Twin

F = TypeVar("F", bound=Callable[..., Any])

_NOT_GIVEN = object()


class DisabledModule(Twin):
    """Calls the original outside capture."""

    __slots__ = ("_is_recursive",)
    _is_recursive: bool

    def __init__(self, module: nn.Module, recursive: bool) -> None:
        super().__init__(module, disabled_function(module, recursive))
        object.__setattr__(self, "_is_recursive", recursive)

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        return disable(self.__wrapped__.forward, self._is_recursive)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"Disabled({self.__wrapped__!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return disable, (self.__wrapped__, self._is_recursive)


class _DisabledCallable:
    """Unlike a closure, it is copied and pickled with what it calls, such as the object of a bound method."""

    __slots__ = ("__call__", "__dict__", "__weakref__")
    __wrapped__: Callable[..., Any]

    def __init__(self, target: Callable[..., Any], recursive: bool) -> None:
        functools.update_wrapper(self, target, updated=())
        self.__call__ = disabled_function(target, recursive)
        self._is_recursive = recursive

    def __reduce__(self) -> tuple[Any, ...]:
        return disable, (self.__wrapped__, self._is_recursive)


@overload
def disable(fn: F, recursive: bool = True, *, reason: str | None = None) -> F: ...
@overload
def disable(*, recursive: bool = True, reason: str | None = None) -> Callable[[F], F]: ...
def disable(fn: Any = _NOT_GIVEN, recursive: bool = True, *, reason: str | None = None) -> Any:
    """Keep `fn` out of capture, and unless `recursive=False` all that it calls. Calling it breaks the graph.

    For a module, the result is a module that shares all its state with the original. `reason` is a note for
    the reader, as in `torch.compiler.disable`.

        @torchtrace.disable
        def plot(x): ...

        model.head = torchtrace.disable(model.head)
    """
    if fn is _NOT_GIVEN:
        return functools.partial(disable, recursive=recursive)
    if isinstance(fn, (staticmethod, classmethod)):
        return type(fn)(disable(fn.__func__, recursive))
    require_callable(fn, "disable")
    refuse_class(fn, "torchtrace.disable")
    if isinstance(fn, nn.Module):
        return DisabledModule(fn, recursive)
    return disabled_function(fn, recursive) if becomes_method(fn) else _DisabledCallable(fn, recursive)


disable.__module__ = "torchtrace"  # pickles name it
