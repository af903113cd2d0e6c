"""Lets the code that FX generates for a traced graph say where it failed, as `csrc/graph/stoppage.h` asks."""

import traceback
from collections.abc import Callable
from typing import Any

from torch import fx

from torchtrace._fx.meta import LazyMeta

_RELEASE = ";  "


def exit_notes(node: fx.Node) -> tuple[int, int]:
    """Its turn, and the last turn at which a side exit needs its value."""
    return node.meta.notes.read_exit(node.meta.node_id) if isinstance(node.meta, LazyMeta) else (-1, -1)


def keeping_needed_values(graph: fx.Graph) -> Callable[[list[str]], list[str]] | None:
    """An edit of the graph's code, which would otherwise drop values that a handler needs."""
    kept = {
        node.name
        for node in graph.nodes
        if exit_notes(node)[1] > max((exit_notes(user)[0] for user in node.users), default=-1)
    }

    def edit(piece: str) -> str:
        if not piece.startswith(_RELEASE):
            return piece
        names = [name for name in piece.removeprefix(_RELEASE).split(" = ") if name not in kept]
        return _RELEASE + " = ".join(names) if len(names) > 1 else "\n"

    return (lambda body: [edit(piece) for piece in body]) if kept else None


def stoppage_of(error: BaseException) -> tuple[int, dict[int, Any]] | None:
    """The turn and the values of the outermost graph whose generated code the error has passed through."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if not isinstance(module, fx.GraphModule) or type(module).forward.__code__ is not frame.f_code:
            continue
        nodes, variables = list(module.graph.nodes), frame.f_locals
        place = (module._lineno_map or {}).get(line - frame.f_code.co_firstlineno)
        values = {exit_notes(node)[0]: variables.get(node.name) for node in nodes}
        turn = exit_notes(nodes[place])[0] if place is not None and place < len(nodes) else -1
        return turn, {key: value for key, value in values.items() if 0 <= key < turn and value is not None}
    return None
