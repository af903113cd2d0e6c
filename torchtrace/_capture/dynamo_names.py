"""Keeps Dynamo from choosing a name that one of our resume stubs has.

It spells its own alike, numbers them from the same start, and fails if the name is in the function's globals
already. So comparing the two on one function would fail, unless Dynamo counts from elsewhere.
"""

import functools
import itertools
from typing import Any

from torchtrace._base.imports import after_import

_FAR_AWAY = 1_000_000


def _move_counter(module: Any) -> None:
    if hasattr(module, "_unique_id_counter"):
        module._unique_id_counter = itertools.count(_FAR_AWAY + next(module._unique_id_counter))


@functools.cache
def keep_apart() -> None:
    after_import("torch._dynamo.bytecode_transformation", _move_counter)
