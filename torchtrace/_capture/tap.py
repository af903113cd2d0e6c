"""`tap`, which a pass or a backend calls."""

import operator
from typing import Any

from torch import fx

from torchtrace._capture import record
from torchtrace._capture.build import current_build
from torchtrace._capture.taps import Taps, log_in_place


def tap(node: fx.Node, name: str | None = None) -> None:
    """Ask for a snapshot of `node`'s value, as it is just after that node. `record` collects it.

    Call it in a pass or a backend, before the graph is compiled. The function's result stays as it is.

        def watch_softmax(gm):
            for node in gm.graph.find_nodes(op="call_method", target="softmax"):
                torchtrace.tap(node, "attention")
    """
    if not isinstance(node, fx.Node):
        raise TypeError(f"tap takes a node of an FX graph, not a {type(node).__name__}")
    if name is not None and not isinstance(name, str):
        raise TypeError(f"a tap's name must be a string, not {name!r}")
    if not has_value(node):
        raise ValueError(f"the node {node.name} has no value to tap")
    value = _value_of(node)
    build = current_build.get()
    if build is None:
        return log_in_place(node, value, name)
    if build.taps is None:
        build.taps = Taps(build.stub, takes_snapshots=bool(record.open_logs.get()))
    return build.taps.add(node, value, name)


def has_value(node: fx.Node) -> bool:
    """False for the output, and for a call that only changes a mode."""
    is_mode_setter = not node.all_input_nodes and node.target in fx.node._side_effectful_functions
    return node.op != "output" and not (is_mode_setter and "tensor_meta" not in node.meta)


def _value_of(node: fx.Node) -> Any:
    """The node that holds `node`'s value, or a tuple of them for an operation with several results."""
    if node.target is operator.setitem:
        return node.args[0]
    items = {
        user.args[1]: user
        for user in node.users
        if user.target is operator.getitem and isinstance(user.args[1], int)
    }
    if items and "tensor_meta" not in node.meta and isinstance(node.meta.get("example_value"), (tuple, list)):
        return tuple(items.values())
    return node
