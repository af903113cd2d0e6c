"""Taps: snapshots that leave a graph as extra outputs, which any backend can compile.

A tapped graph has two versions, each compiled when it is first needed. For the one that runs while nothing
is recording, `tap` leaves the graph alone.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from torchtrace._base.errors import BackendError
from torchtrace._capture import record
from torchtrace._capture.record import Label
from torchtrace._fx.builder import recompile_later
from torchtrace._fx.outputs import append_outputs, outputs_of

_MARK = "torchtrace_snapshot"


@dataclasses.dataclass
class _Tap:
    label: Label
    snapshots: list[fx.Node]
    spec: pytree.TreeSpec  # how they make up the value
    positions: list[int] | None = None  # among the outputs, once the step that made the tap has ended


class Taps:
    """The taps that the passes and the backend ask for in one compilation."""

    def __init__(self, stub: str, *, takes_snapshots: bool) -> None:
        self.stub = stub
        self.takes_snapshots = takes_snapshots
        self._taps: list[_Tap] = []

    def add(self, node: fx.Node, value: Any, name: str | None) -> None:
        if not self.takes_snapshots:
            return
        parts, spec = pytree.tree_flatten(value)
        snapshots = [_snapshot_of(part, max(node, part)) for part in parts]
        append_outputs(node.graph, snapshots)
        self._taps.append(_Tap(Label.of(node, name, self.stub), snapshots, spec))
        _refresh(node.graph)

    def locate(self, culprit: str) -> None:
        """Finds the new snapshots among the outputs. Later steps may copy the graph, but move no output."""
        places: dict[fx.Node, int] = {}
        fresh = [tap for tap in self._taps if tap.positions is None]
        for graph in {node.graph for tap in fresh for node in tap.snapshots}:
            places |= {out: place for place, out in enumerate(outputs_of(graph)) if isinstance(out, fx.Node)}
        for tap in fresh:
            if not all(node in places for node in tap.snapshots):
                raise BackendError(
                    f"{culprit} removed the output of the tap {tap.label.name!r} from {self.stub}; "
                    "read the graph's outputs after the last call to tap"
                )
            tap.positions = [places[node] for node in tap.snapshots]

    @property
    def positions(self) -> set[int]:
        return {position for tap in self._taps for position in tap.positions or ()}

    def logging(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """`compiled`, with the snapshots going to the open logs instead of its caller."""
        taken = self.positions
        if not taken:
            return compiled
        taps = [(tap.label, tap.spec, tap.positions or []) for tap in self._in_running_order()]

        def run(*inputs: Any) -> list[Any]:
            outputs = compiled(*inputs)
            if len(outputs) <= max(taken):
                raise BackendError(f"the backend compiled {self.stub} before its last call to tap")
            for label, spec, positions in taps:
                record.write(label.entry(pytree.tree_unflatten([outputs[at] for at in positions], spec)))
            return [output for position, output in enumerate(outputs) if position not in taken]

        return run

    def _in_running_order(self) -> list[_Tap]:
        """Taps may be asked for in any order. A copy of a graph keeps the names of its nodes."""
        ranks = {node.name: rank for rank, node in enumerate(self._taps[-1].snapshots[0].graph.nodes)}
        return sorted(self._taps, key=lambda tap: ranks.get(tap.snapshots[0].name, 0))


def log_in_place(node: fx.Node, value: Any, name: str | None) -> None:
    """For a graph from which no stub is going to take outputs, as after export: it has to log for itself."""
    stub = getattr(node.graph.owning_module, "meta", {}).get("stub")
    with node.graph.inserting_before(_place_after(max([node, *pytree.tree_leaves(value)]))):
        node.graph.call_function(log_snapshot, (value, *Label.of(node, name, stub))).meta[_MARK] = True
    _refresh(node.graph)


def snapshot(value: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), value)


@fx.node.has_side_effect
def log_snapshot(value: Any, *label: Any) -> None:
    if record.open_logs.get():
        record.write(Label(*label).entry(snapshot(value)))


def is_snapshot(node: fx.Node) -> bool:
    return _MARK in node.meta


def _place_after(node: fx.Node) -> fx.Node:
    """The node before which to insert, so that inputs stay first and snapshots keep their order."""
    following = node.next
    while following.op == "placeholder" or is_snapshot(following):
        following = following.next
    return following


def _snapshot_of(value: fx.Node, point: fx.Node) -> fx.Node:
    graph = value.graph
    with graph.inserting_before(_place_after(point)):
        if "tensor_meta" in value.meta:
            detached = graph.call_method("detach", (value,))
            made = [detached, graph.call_method("clone", (detached,))]
        else:  # a number, a tensor whose sizes depend on data, or whatever a pass has added
            made = [graph.call_function(snapshot, (value,))]
    for node in made:
        node.meta[_MARK] = True
    return made[-1]


def _refresh(graph: fx.Graph) -> None:
    """Makes `forward` follow the edit, without generating code for each of a thousand taps if it can."""
    module = graph.owning_module
    if module is not None:
        recompile_later(module)
