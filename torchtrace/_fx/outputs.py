"""A graph's outputs, and the rules for changing them: none may be lost, and none may take another's place."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from torchtrace._base.errors import BackendError

_HOW_TO_ADD = (
    "To see a value, call torchtrace.tap(node) and run under torchtrace.record(). "
    "To return it, append it to the graph's outputs and use nopython=True or torchtrace.export."
)


def output_node(graph: fx.Graph) -> fx.Node:
    node: fx.Node = next(node for node in reversed(graph.nodes) if node.op == "output")
    return node


def outputs_of(graph: fx.Graph) -> list[Any]:
    returned = output_node(graph).args[0]
    return list(returned) if isinstance(returned, (tuple, list)) else [returned]


def append_outputs(graph: fx.Graph, nodes: Sequence[fx.Node]) -> None:
    output_node(graph).args = ((*outputs_of(graph), *nodes),)


def _identity(output: Any) -> object:
    """What a traced node has in common with its copies in other graphs."""
    return getattr(output.meta, "node_id", output) if isinstance(output, fx.Node) else id(output)


def check_kept(before: Sequence[Any], after: Sequence[Any], culprit: str, stub: str) -> None:
    """An output may be replaced by a new value, but not removed or moved."""
    if len(after) < len(before):
        raise BackendError(
            f"{culprit} removed outputs of {stub}: the program needs {len(before)}, "
            f"and {len(after)} are left. {_HOW_TO_ADD}"
        )
    old = [_identity(output) for output in before]
    new = [_identity(output) for output in after]
    arrivals = {key: place for place, key in enumerate(new) if place >= len(old) or old[place] != key}
    for place, key in enumerate(old):
        if new[place] != key and key in arrivals:
            raise BackendError(
                f"{culprit} moved output {place} of {stub} ({before[place]}) to position {arrivals[key]}, "
                f"where the program will not find it. {_HOW_TO_ADD}"
            )


def unclaimed_outputs(culprit: str, stub: str, count: int) -> BackendError:
    return BackendError(
        f"{culprit} added {count} to the outputs of {stub}, which would be lost. {_HOW_TO_ADD}"
    )


def wrong_outputs(stub: str, returned: object, expected: int) -> BackendError:
    """For a compiled graph whose result, at run time, is not what the rewritten code unpacks."""
    if not isinstance(returned, (tuple, list)):
        return BackendError(
            f"the backend's callable for {stub} returned a {type(returned).__name__}; "
            f"it must return a tuple or list of the graph's {expected} outputs"
        )
    return BackendError(
        f"the backend's callable for {stub} returned {len(returned)} outputs, "
        f"and the graph has {expected}. {_HOW_TO_ADD}"
    )
