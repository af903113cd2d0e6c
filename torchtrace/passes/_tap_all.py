"""A pass that taps many nodes at once."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torchtrace._base.control import require_callable
from torchtrace._capture.tap import has_value, tap
from torchtrace._capture.taps import is_snapshot


@dataclasses.dataclass(frozen=True)
class _TapAll:
    """Unlike a closure it can be pickled, and equals another like it, so that the two share a cache."""

    where: Callable[[fx.Node], object] | None

    __name__ = "tap_all"

    def __reduce__(self) -> tuple[Any, ...]:
        return tap_all, (self.where,)

    def __call__(self, gm: fx.GraphModule) -> None:
        where = _computes_a_tensor if self.where is None else self.where
        for node in list(gm.graph.nodes):
            if not is_snapshot(node) and has_value(node) and where(node):
                tap(node)


def _computes_a_tensor(node: fx.Node) -> bool:
    if not node.op.startswith("call"):
        return False
    if "tensor_meta" in node.meta or node.target is operator.setitem:
        return True
    return isinstance(node.meta.get("example_value"), torch.Tensor)  # one whose sizes depend on data


def tap_all(where: Callable[[fx.Node], object] | None = None) -> Callable[[fx.GraphModule], None]:
    """A pass that taps each node for which `where(node)` is true; by default, each that computes a tensor.

    adds = torchtrace.passes.tap_all(where=lambda node: node.target is operator.iadd)
    with torchtrace.record() as log:
        torchtrace.optimize(passes=[adds])(fn)(x)
    """
    if isinstance(where, fx.GraphModule):
        raise TypeError("tap_all returns the pass: write passes=[tap_all()], with parentheses")
    if where is not None:
        require_callable(where, "tap_all")
    return _TapAll(where)
