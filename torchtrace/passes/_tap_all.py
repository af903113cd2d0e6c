"""A pass that taps many nodes at once."""

import operator
from collections.abc import Callable

import torch
from torch import fx

from torchtrace._control import require_callable
from torchtrace._taps import has_value, is_snapshot, tap


class _TapAll:
    """A class rather than a closure, so that a module optimized with it can be pickled."""

    __name__ = "tap_all"

    def __init__(self, where: Callable[[fx.Node], object]) -> None:
        self.where = where

    def __call__(self, gm: fx.GraphModule) -> None:
        for node in list(gm.graph.nodes):
            if not is_snapshot(node) and has_value(node) and self.where(node):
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
    return _TapAll(_computes_a_tensor if where is None else where)
