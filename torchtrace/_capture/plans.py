"""What the native backend runs for a graph, with the user's lines; see csrc/runtime/launches.h."""

import os
from typing import Any

from torch import fx

from torchtrace._fx.failure import exit_notes
from torchtrace._fx.origins import line_of, printable

KINDS = ("fused", "layer", "library", "autograd", "dispatcher", "python", "data")
# The kinds that gain nothing.
REASONS = {
    "autograd": "autograd has to record it",
    "dispatcher": "it has to be called as the program called it",
    "python": "it only has a form in Python",
    "data": "its result depends on data",
}
_MOST_LINES = 6

Launch = tuple[int, str, list[int], bool]


def label_of(node: fx.Node) -> str:
    if isinstance(node.target, str):
        return node.target
    return str(getattr(node.target, "__name__", type(node.target).__name__))


def rows_of(launches: list[Launch], gm: fx.GraphModule) -> list[dict[str, Any]]:
    """A row's `nodes` are positions in the graph."""
    nodes = list(gm.graph.nodes)
    positions = {exit_notes(node)[0]: position for position, node in enumerate(nodes)}
    rows = []
    for kind, name, turns, is_backward in launches:
        own = [positions[turn] for turn in turns if turn >= 0 and turn in positions]
        name = name or (label_of(nodes[own[0]]) if own else "a call")
        phase = "backward" if is_backward else "forward"
        rows.append({"kind": KINDS[kind], "name": name, "phase": phase, "nodes": own})
    return rows


def text_of(launches: list[Launch], gm: fx.GraphModule) -> str:
    nodes = list(gm.graph.nodes)
    lines = []
    for row in rows_of(launches, gm):
        found = (line_of(nodes[position]) for position in row["nodes"])
        places = list(dict.fromkeys(f"{os.path.basename(file)}:{line}" for file, line in found if file))
        shown = [*places[:_MOST_LINES], *["..."] * (len(places) > _MOST_LINES)]
        operations = row["name"].removeprefix("fused(").removesuffix(")")
        at = f"  {'backward of' if row['phase'] == 'backward' else 'at'} {', '.join(shown)}" if shown else ""
        lines.append(printable(f"{row['kind']:10} {operations}{at}"))
    return "\n".join(lines)
