"""`compile` and `install`, for programs that were written for torch.compile."""

import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

import torch

from torchtrace._backends import Backend, registry
from torchtrace._base.control import disabled_function
from torchtrace._capture.module import OptimizedModule, with_original_name
from torchtrace._capture.optimize import optimize
from torchtrace._tracing.rules import is_left_to_pytorch, is_pytorch

F = TypeVar("F", bound=Callable[..., Any])

# These call torch.compile for the user.
_RELAYS = ("Module.compile", "compile")


@overload
def compile(
    model: F,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | Backend = "native",
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    disable: bool = False,
) -> F: ...
@overload
def compile(
    model: None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | Backend = "native",
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    disable: bool = False,
) -> Callable[[F], F]: ...
def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | Backend = "native",
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    disable: bool = False,
) -> Any:
    """`optimize` with the signature of `torch.compile`.

    model = torchtrace.compile(model)

    @torchtrace.compile(fullgraph=True)
    def step(batch): ...
    """
    is_off = disable or "1" in map(os.environ.get, ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"))
    resolved = registry.backend_for_compile(backend)
    optimizer = optimize(
        resolved, nopython=fullgraph, dynamic=dynamic, mode=mode, options=options, disable=is_off
    )

    def decorate(target: Any) -> Any:
        optimized = optimizer(target)
        return (
            with_original_name(optimized)
            if isinstance(optimized, OptimizedModule) and not is_off
            else optimized
        )

    return decorate if model is None else decorate(model)


class Installation:
    """What `install` returns. As a context manager, it is removed at the end of the block."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._previous = torch.compile
        self._is_removed = False

        @disabled_function
        @functools.wraps(self._previous)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            if self._is_removed or _is_for_pytorch(sys._getframe(2).f_code):
                return _call_previous(self._previous, args, kwargs)
            return self._compile(**inspect.signature(self._previous).bind(*args, **kwargs).arguments)

        vars(redirected)["_installation"] = self
        torch.compile = redirected

    def _compile(self, model: Any = None, **given: Any) -> Any:
        if model is None:
            return lambda target: self._compile(target, **given)
        if torch.compiler.is_exporting() or isinstance(model, type) or is_left_to_pytorch(model):
            return _call_previous(self._previous, (model,), given)
        is_default = given.get("backend") in (None, "inductor")
        backend = self._backend if is_default else registry.backend_for_compile(given["backend"])
        kept = ["fullgraph", "dynamic", "disable"]
        if backend is registry.inductor or not (
            is_default or backend in (registry.eager, registry.aot_eager)
        ):
            kept += ["mode", "options"]
        elif backend is registry.native:
            kept += ["mode"]
        return compile(model, backend=backend, **{name: given[name] for name in kept if name in given})

    def remove(self) -> None:
        """Give `torch.compile` back. What was compiled meanwhile stays with torchtrace."""
        self._is_removed = True
        while (newest := getattr(torch.compile, "_installation", None)) is not None and newest._is_removed:
            torch.compile = newest._previous

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _is_for_pytorch(caller: types.CodeType) -> bool:
    """Or a later installation has found that it is."""
    is_own_use = is_pytorch(caller.co_filename) and caller.co_qualname not in _RELAYS
    return is_own_use or caller is _call_previous.__code__


def _call_previous(previous: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return previous(*args, **kwargs)


def install(backend: str | Backend | None = None) -> Installation:
    """Make `torch.compile` and `nn.Module.compile` use torchtrace, for libraries that call them.

    A caller's own backend is kept. The default one becomes `backend`, or `"native"`.

        torchtrace.install()
        Trainer(model, TrainingArguments(torch_compile=True), ...).train()
    """
    resolved = registry.backend_for_compile("native" if backend is None else backend)
    optimize(resolved)  # so that a bad one is refused now
    return Installation(resolved)
