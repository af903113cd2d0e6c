"""Calls a backend, with the care that `aot` takes if it is somebody else's and built on AOTAutograd.

Such a backend is often a plain function that calls AOTAutograd inside, which shows only once it has run.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torchtrace._backends import Backend, aot_modes
from torchtrace._backends.registry import BUILT_IN
from torchtrace._fx.builder import copy_graph

_AOT_MODULES = ("torch._inductor", "torch._dynamo.backends.common", "torch._dynamo.backends.inductor")


def call_backend(backend: Backend, gm: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    if any(backend is own for own in BUILT_IN.values()):
        return backend(gm, example_inputs)
    if _is_aot_compiler(backend):
        return _call_prepared(backend, gm, example_inputs)

    watch = _Watch()
    if not _needs_preparing(gm, example_inputs):
        compiled = backend(gm, example_inputs)
        if not watch.saw_bare_aot():
            return compiled
        from torchtrace._backends import aot_limits

        return aot_limits.where_valid(compiled, gm, example_inputs)

    unedited, initial_modes = copy_graph(gm.graph), aot_modes.current(gm.graph)
    try:
        compiled = backend(gm, example_inputs)
        if not watch.saw_bare_aot():
            return compiled
    except Exception:
        if not watch.saw_bare_aot():
            raise
    for change in initial_modes:
        change()
    original = fx.GraphModule(gm, unedited)
    original.meta.update(gm.meta)
    return _call_prepared(backend, original, example_inputs)


def _call_prepared(backend: Backend, gm: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    from torchtrace._backends import aot

    return aot.compile_graph(backend, gm, example_inputs)


def _is_aot_compiler(backend: object) -> bool:
    while isinstance(backend, functools.partial):
        backend = backend.func
    return str(getattr(backend, "__module__", "")).startswith(_AOT_MODULES)


def _needs_preparing(gm: fx.GraphModule, example_inputs: list[Any]) -> bool:
    """Whether AOTAutograd, given the graph and the real inputs, would compile in what may change."""
    has_numbers = not all(isinstance(example, torch.Tensor) for example in example_inputs)
    return has_numbers or "fake_mode" in gm.meta or aot_modes.ends_in_other_modes(gm.graph)


class _Watch:
    """Tells whether AOTAutograd has run since, other than for a built-in backend. Imports nothing."""

    def __init__(self) -> None:
        self._before = self._read_counters()

    def saw_bare_aot(self) -> bool:
        theirs, ours = self._read_counters()
        return theirs != self._before[0] and ours == self._before[1]

    @staticmethod
    def _read_counters() -> tuple[str, str]:
        def read(module: str, counter: str) -> str:
            # repr is the one way to read a count without advancing it.
            return repr(getattr(sys.modules.get(module), counter, itertools.count()))

        theirs = read("torch._functorch.aot_autograd", "AOT_COUNTER")
        return theirs, read("torchtrace._backends.aot", "requests")
