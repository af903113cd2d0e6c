"""Remembers what was optimized, so that a report can say which of it has never run."""

import contextlib
import inspect
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from torchtrace import _C
from torchtrace._capture.methods import reached_from

_HINT_FOR_MODULE = (
    "Call the module that came back, or its methods: the original stays eager. If other code holds the "
    "original, write model.forward = torchtrace.compile(model.forward). If the work is in a method that "
    "calls no module, compile that method."
)
_HINT_FOR_FUNCTION = "Call the function that came back, or put it where its callers look it up."

# By the object whose life a cache would share.
_rows = WeakIdKeyDictionary()


def remember(optimized: _C.Optimized, target: object) -> None:
    code = optimized._shown.__code__
    is_module = isinstance(target, nn.Module)
    name = code.co_qualname if inspect.isroutine(target) else type(target).__name__
    row = {"function": name, "filename": code.co_filename, "lineno": code.co_firstlineno}
    with contextlib.suppress(TypeError):  # it takes no weak reference
        _rows[optimized._owner] = {**row, "hint": _HINT_FOR_MODULE if is_module else _HINT_FOR_FUNCTION}


def forget(owner: object) -> None:
    """It has become part of another function's graph."""
    with contextlib.suppress(TypeError):
        _rows.pop(owner, None)


def forget_all() -> None:
    _rows.clear()


def never_run(owners: list[object] | None) -> list[dict[str, Any]]:
    """Among those, or all."""

    def has_run(owner: object) -> bool:
        parts = reached_from(owner) if isinstance(owner, nn.Module) else []
        return any(not each["is_ambient"] for part in (owner, *parts) for each in _C.history(part))

    return [
        row
        for owner, row in list(_rows.items())
        if (owners is None or any(owner is each for each in owners)) and not has_run(owner)
    ]
