"""Declares conformance cases and compares what two runs of one case observed."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

Capture = Literal["whole", "partial", "any"]

# A C function whose effect no tracer can know, so a call to it must break the graph.
opaque_call = os.sched_yield


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    body: Callable[[Callable[..., Any]], Any]
    capture: Capture
    max_graphs: int | None
    min_ops: int


CASES: list[Case] = []


def case(capture: Capture, max_graphs: int | None = None, min_ops: int = 1) -> Callable[..., Any]:
    """Register `body(opt)`, which wraps callables in `opt` and returns what it observed.

    capture: "whole" allows no graph break, "partial" allows breaks, and both need at least
    min_ops operations to run inside graphs; "any" asks only for eager's behaviour.
    max_graphs bounds how many graphs are compiled.
    """

    def register(body: Callable[..., Any]) -> Callable[..., Any]:
        CASES.append(Case(f"{body.__module__}.{body.__name__}", body, capture, max_graphs, min_ops))
        return body

    return register


def outcome(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The call's result, or its exception's type and message."""
    try:
        return fn(*args, **kwargs)
    except Exception as error:
        return ("raised", type(error).__name__, str(error))


def difference(want: Any, got: Any, where: str = "result") -> str | None:
    """The first difference between eager's observation and the optimized one, if any."""
    if type(want).__qualname__ != type(got).__qualname__:
        return f"{where}: type {type(got).__qualname__}, eager gives {type(want).__qualname__}"
    if isinstance(want, torch.Tensor):
        return _tensor_difference(want, got, where)
    if isinstance(want, Mapping):
        return difference(list(want.items()), list(got.items()), where)
    if isinstance(want, (list, tuple)):
        if len(want) != len(got):
            return f"{where}: {got!r:.120}, eager gives {want!r:.120}"
        pairs = enumerate(zip(want, got, strict=True))
        return next(filter(None, (difference(w, g, f"{where}[{i}]") for i, (w, g) in pairs)), None)
    if dataclasses.is_dataclass(want) and not isinstance(want, type):
        return difference(vars(want), vars(got), where)
    if isinstance(want, float):
        both_nan = math.isnan(want) and math.isnan(got)
        same = both_nan or math.isclose(want, got, rel_tol=1e-5, abs_tol=1e-6)
    else:
        same = bool(want == got)
    return None if same else f"{where}: {got!r:.120}, eager gives {want!r:.120}"


def _strides(tensor: torch.Tensor) -> list[int]:
    """Those that decide where an element is."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _tensor_difference(want: torch.Tensor, got: torch.Tensor, where: str) -> str | None:
    if want.requires_grad != got.requires_grad:
        return f"{where}: requires_grad {got.requires_grad}, eager gives {want.requires_grad}"
    if want.layout is torch.strided and want.shape == got.shape and _strides(want) != _strides(got):
        return f"{where}: strides {got.stride()}, eager gives {want.stride()}"
    try:
        torch.testing.assert_close(got.detach(), want.detach(), equal_nan=True)
    except AssertionError as error:
        return f"{where}: {' '.join(str(error).split())[:160]}"
    return None
