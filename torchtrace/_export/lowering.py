"""The names under which `torchtrace._inspect.dump` imports `aten_graph`."""

from torchtrace._export.aten_graph import Input, lower

__all__ = ["Input", "lower"]
