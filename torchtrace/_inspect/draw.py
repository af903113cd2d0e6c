"""Pictures of a graph, laid out by Graphviz, and GraphML files."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import fx

from torchtrace._base.errors import TorchTraceError
from torchtrace._fx.origins import printable
from torchtrace._inspect.networkx import FORMAT_VERSION, to_networkx

if TYPE_CHECKING:
    import networkx

_SUFFIXES = (".svg", ".png", ".dot", ".graphml")
_FILLS = {"forward": "#d6e6f7", "backward": "#fbdfc3"}
_LINES = {"forward": "#2f6399", "backward": "#b5601a"}
# Beyond this many nodes, Graphviz takes minutes to place labels and to route long edges around boxes.
_DETAILED_NODES = 150
_QUICK_LAYOUT = "graph [splines=line, nslimit=1, nslimit1=5, mclimit=0.2];"
_TAG = 'shape=plain, style=""'
_NO_GRAPHVIZ = (
    "a picture needs Graphviz, and its `dot` is not on the PATH. Install it with `apt-get install graphviz`, "
    "`brew install graphviz` or `conda install graphviz`, or write a .dot or .graphml file instead."
)


def draw(gm: fx.GraphModule, path: str | os.PathLike[str]) -> None:
    """Write the graph to a `.svg`, `.png`, `.dot` or `.graphml` file. The first two need Graphviz.

    Forward operations are blue and backward ones orange, each in a box for its module.

        torchtrace.draw(torchtrace.joint_graph(model, (x,)), "joint.svg")
    """
    file = Path(path)
    suffix = file.suffix.lower()
    if suffix not in _SUFFIXES:
        raise ValueError(f"draw writes {', '.join(_SUFFIXES)}, and can't tell which {file.name!r} should be")
    graph = to_networkx(gm)
    if suffix == ".graphml":
        _write_graphml(graph, file)
    else:
        source = "\n".join(_dot_lines(graph)).encode()
        file.write_bytes(source if suffix == ".dot" else _render(source, suffix[1:]))


def _render(source: bytes, image_format: str) -> bytes:
    program = shutil.which("dot")
    if program is None:
        raise TorchTraceError(_NO_GRAPHVIZ)
    done = subprocess.run([program, f"-T{image_format}"], input=source, capture_output=True, check=False)
    if done.returncode != 0:
        raise TorchTraceError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def _write_graphml(graph: networkx.MultiDiGraph, file: Path) -> None:
    """GraphML holds only numbers and strings, so `args` and `shape` become JSON, and None is left out."""
    import networkx

    for *_, data in (*graph.nodes(data=True), *graph.edges(data=True)):
        for key, value in list(data.items()):
            if value is None:
                del data[key]
            elif not isinstance(value, int):
                data[key] = printable(value) if isinstance(value, str) else json.dumps(value, default=str)
    networkx.write_graphml(graph, file)


def _quoted(*lines: str) -> str:
    """A DOT string that shows these lines as they are. Graphviz would read both escapes and HTML entities."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'


@dataclasses.dataclass
class _Box:
    """A module's nodes in one phase, and its submodules."""

    nodes: list[str] = dataclasses.field(default_factory=list)
    boxes: dict[str, _Box] = dataclasses.field(default_factory=dict)


def _dot_lines(graph: networkx.MultiDiGraph) -> Iterator[str]:
    # Picking one of several results is drawn as an edge, from the operation straight to the user.
    picks = {name: (source, data["output"]) for source, name, data in graph.edges(data=True)}
    picks = {name: pick for name, pick in picks.items() if pick[1] is not None}
    ids = {name: f"n{place}" for place, name in enumerate(graph)}
    phases = {phase: _Box() for phase in _FILLS}
    for name, data in graph.nodes(data=True):
        if name not in picks:
            box = phases[data["phase"]]
            for part in filter(None, (_module_of(data) or "").split(".")):
                box = box.boxes.setdefault(part, _Box())
            box.nodes.append(f"{ids[name]} [{_node_style(name, data)}];")

    yield f"// torchtrace graph, version {FORMAT_VERSION}"
    yield "digraph {"
    yield 'graph [fontname="Helvetica", fontsize=11, labeljust=l, ranksep=0.25, nodesep=0.3, newrank=true];'
    yield 'node [fontname="Helvetica", fontsize=11, shape=box, style="filled,rounded", height=0.3];'
    yield 'edge [fontname="Helvetica", fontsize=9, arrowsize=0.6];'
    is_detailed = len(graph) - len(picks) <= _DETAILED_NODES
    if not is_detailed:
        yield _QUICK_LAYOUT
    for phase, box in phases.items():
        yield from _box_lines(box, phase, phase)
    for place, (source, name, data) in enumerate(graph.edges(data=True)):
        if name not in picks:
            label = "" if data["shape"] is None else f" {data['dtype']}{list(data['shape'])}"
            while source in picks:
                source, output = picks[source]
                label = f" #{output}{label}"
            phase = graph.nodes[source]["phase"]
            is_saved = (phase, graph.nodes[name]["phase"]) == ("forward", "backward")
            style = f'color="{_LINES[phase]}", style={"dashed" if is_saved else "solid"}'
            caption = "label" if is_detailed else "tooltip"
            tail, head = ids[source], ids[name]
            # In a large graph these edges span most of the picture, so they end at a tag instead.
            if not is_detailed and is_saved:
                tail = f"tag{place}"
                yield f"{tail} [label={_quoted(source)}, {_TAG}];"
            elif not is_detailed and graph.nodes[name]["op"] == "output":
                head = f"tag{place}"
                yield f'{head} [label="output {data["position"]}", {_TAG}];'
            yield f"{tail} -> {head} [{caption}={_quoted(label)}, {style}];"
    yield "}\n"


def _module_of(data: dict[str, Any]) -> str | None:
    module: str | None = data["parameter"].rpartition(".")[0] if data["parameter"] else data["module"]
    return module


def _node_style(name: str, data: dict[str, Any]) -> str:
    phase = data["phase"]
    if data["op"].startswith("call"):
        label = data["target"].removeprefix("aten.").removesuffix(".default")
        look = f'fillcolor="{_FILLS[phase]}"'
    else:
        label = data["parameter"] or name
        look = "shape=ellipse, fillcolor=white"
    tooltip = _quoted(
        name, *(f"{key} = {value}" for key, value in data["args"].items()), data["source"] or ""
    )
    return f'label={_quoted(label)}, tooltip={tooltip}, color="{_LINES[phase]}", {look}'


def _box_lines(box: _Box, phase: str, key: str) -> Iterator[str]:
    yield from box.nodes
    for place, (name, inner) in enumerate(box.boxes.items()):
        title = name if phase == "forward" else f"{name} (backward)"
        yield f"subgraph cluster_{key}_{place} {{"
        yield f'label={_quoted(title)}; color="{_LINES[phase]}"; fontcolor="{_LINES[phase]}"; style=rounded;'
        yield from _box_lines(inner, phase, f"{key}_{place}")
        yield "}"
