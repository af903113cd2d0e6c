"""Keeps Dynamo from choosing a name that one of our resume stubs has.

It spells its own alike, numbers them from the same start, and fails if the name is in the function's globals
already. So comparing the two on one function would fail, unless Dynamo counts from elsewhere.
"""

import functools
import itertools
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_COUNTER_MODULE = "torch._dynamo.bytecode_transformation"
_FAR_AWAY = 1_000_000


def _move_counter(module: Any) -> None:
    if hasattr(module, "_unique_id_counter"):
        module._unique_id_counter = itertools.count(_FAR_AWAY + next(module._unique_id_counter))


class _AfterImport:
    """Moves the counter when Dynamo is imported, which takes over a second and may never be needed."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _COUNTER_MODULE else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_move(module: ModuleType) -> None:
                execute(module)
                _move_counter(module)

            spec.loader.exec_module = execute_and_move  # type: ignore[method-assign]
        return spec


@functools.cache
def keep_apart() -> None:
    if _COUNTER_MODULE in sys.modules:
        _move_counter(sys.modules[_COUNTER_MODULE])
    else:
        sys.meta_path.insert(0, _AfterImport())
