"""Backends by name."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from torchtrace import _C
from torchtrace._backends import Backend
from torchtrace._base.control import require_callable
from torchtrace._fx.subgraphs import inductor_settings, with_direct_calls

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

B = TypeVar("B", bound=Backend)


def eager(gm: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    """Runs the graph's generated Python."""
    return with_direct_calls(gm).forward


def native(
    gm: torch.fx.GraphModule, example_inputs: list[Any], cuda_graphs: bool = True, freezing: bool = False
) -> Callable[..., Any]:
    """Runs the graph from C++, as fused kernels and ATen operations."""
    return _C.native_backend(gm, example_inputs, cuda_graphs, freezing)


def aot_eager(gm: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    """Has AOTAutograd trace the forward and backward ATen graphs, and runs them in Python."""
    from torchtrace._backends import aot_cache

    aot_cache.redirect()
    from torch._dynamo.backends import debugging
    from torch._inductor import config

    from torchtrace._backends import aot

    with config.patch(fallback_random=True):  # or FX takes an unused draw for dead code
        compiled = aot.compile_graph(debugging.aot_eager, gm, example_inputs)
    run = functools.partial(compiled)
    vars(run)["writes_last"] = True  # so after an error the frame can run again in CPython
    return run


def inductor(
    gm: torch.fx.GraphModule, example_inputs: list[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Has Inductor generate and compile kernels for the forward and backward graphs."""
    from torchtrace._backends import aot_cache

    aot_cache.redirect()
    from torch._inductor.compile_fx import compile_fx

    from torchtrace._backends import aot

    compiler = functools.partial(compile_fx, config_patches={**(options or {}), **inductor_settings(gm)})
    return aot.compile_graph(cast(Backend, compiler), gm, example_inputs)


BUILT_IN: dict[str, Backend] = {
    "eager": eager,
    "native": native,
    "aot_eager": aot_eager,
    "inductor": inductor,
}
_registered = dict(BUILT_IN)
NAME_IN_DYNAMO = "torchtrace"


def _entry_points() -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    groups = ("torch_dynamo_backends", "torchtrace_backends")  # the later one wins
    found = {point.name: point for group in groups for point in entry_points(group=group)}
    found.pop(NAME_IN_DYNAMO, None)
    return found


def register_backend(backend: B, name: str | None = None) -> B:
    """Make `backend` available by name; by default its `__name__`. Returns it, so it can be a decorator.

    @torchtrace.register_backend
    def show(gm, example_inputs):
        print(gm.code)
        return gm.forward
    """
    require_callable(backend, "register_backend")
    name = name if name is not None else getattr(backend, "__name__", None)
    if not isinstance(name, str):
        raise TypeError(f"register_backend needs a name for {backend!r}")
    if name in BUILT_IN:
        raise ValueError(f"{name!r} is a built-in backend; choose another name")
    _registered[name] = backend
    return backend


def lookup_backend(name: str) -> Backend:
    """The backend of that name: built in, registered, or from a package's entry point.

    compiled = torchtrace.lookup_backend("native")(gm, example_inputs)
    """
    if name not in _registered:
        point = _entry_points().get(name)
        if point is None:
            raise ValueError(f"unknown backend {name!r}; the known ones are {', '.join(list_backends())}")
        _registered[name] = point.load()
    return _registered[name]


def backend_for_compile(backend: str | Backend) -> Backend:
    """A name may also be one that Dynamo knows."""
    if not isinstance(backend, str):
        return backend
    if backend == NAME_IN_DYNAMO:
        return native
    if backend not in _registered and backend not in _entry_points():
        from torch._dynamo.backends import registry

        if backend in registry.list_backends(exclude_tags=()):
            return cast(Backend, registry.lookup_backend(backend))
    return lookup_backend(backend)


def list_backends() -> list[str]:
    """The names that `optimize` and `lookup_backend` accept, sorted.

    assert "native" in torchtrace.list_backends()
    """
    return sorted({*_registered, *_entry_points()})
