"""The backends by name, and the adapters to AOTAutograd."""

from collections.abc import Callable
from typing import Any

from torch import fx

Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]
