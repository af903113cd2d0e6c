"""An FX graph as plain data in a NetworkX graph."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from torchtrace._fx import gradients
from torchtrace._fx.origins import line_of, module_of
from torchtrace._fx.schemas import bound_arguments

if TYPE_CHECKING:
    import networkx

FORMAT_VERSION = 1


def to_networkx(gm: fx.GraphModule) -> networkx.MultiDiGraph:
    """The graph as a `MultiDiGraph` of plain data, keyed by node name, with one edge for each use of a value.

    Nodes have `op`, `target`, `args`, `phase`, `module`, `source`, `parameter` and `gradient_of`; edges
    have `arg`, `position`, `output`, `shape` and `dtype`. It can be unpickled without torch.

        graph = torchtrace.to_networkx(torchtrace.joint_graph(model, (x,)))
        saved = {u for u, v in graph.edges() if graph.nodes[u]["phase"] != graph.nodes[v]["phase"]}
    """
    import networkx

    if not isinstance(gm, fx.GraphModule):
        raise TypeError(f"expected a torch.fx.GraphModule, not a {type(gm).__name__}")
    graph = networkx.MultiDiGraph(version=FORMAT_VERSION)
    for node in gm.graph.nodes:
        arguments = bound_arguments(node)
        filename, line = line_of(node)
        graph.add_node(
            node.name,
            op=node.op,
            target=_name_of(node.target),
            args={name: _plain(value) for name, value in arguments.items()},
            phase="backward" if _backward_pass_of(node) else node.meta.get("phase", "forward"),
            module=module_of(node),
            source=None if filename is None else f"{filename}:{line}",
            parameter=node.meta.get("parameter"),
            gradient_of=_owner_of(node),
        )
        for name, value in arguments.items():
            for position, used in _uses(value):
                graph.add_edge(used.name, node.name, arg=name, position=position, **_carried(used, node))
    return graph


def _backward_pass_of(node: fx.Node) -> fx.Node | None:
    """In a training step's graph: the pass that the node is, or of which it picks a gradient."""
    source = node.args[0] if node.target is operator.getitem else node
    return (
        source
        if isinstance(source, fx.Node) and source.target in (gradients.backward, gradients.grad)
        else None
    )


def _owner_of(node: fx.Node) -> str | None:
    source: Any = _backward_pass_of(node)
    if source is None or source is node:
        return node.meta.get("gradient_of")
    leaf = source.args[2][node.args[1]]
    return str(leaf.meta.get("parameter", leaf.name))


def _uses(argument: Any) -> Iterator[tuple[int | None, fx.Node]]:
    """Each node in an argument, with its position if the argument is a list."""
    items = enumerate(argument) if isinstance(argument, (tuple, list)) else [(None, argument)]
    for position, item in items:
        found: list[fx.Node] = []
        fx.map_arg(item, found.append)
        yield from ((position, node) for node in found)


def _carried(producer: fx.Node, user: fx.Node) -> dict[str, Any]:
    value, output = _value_of(producer), None
    if user.target is operator.getitem and not hasattr(value, "shape") and isinstance(user.args[1], int):
        output = user.args[1]
        value = value[output] if isinstance(value, (tuple, list)) else _value_of(user)
    if not hasattr(value, "shape"):
        return {"output": output, "shape": None, "dtype": None}
    return {"output": output, "shape": _plain(tuple(value.shape)), "dtype": _plain(value.dtype)}


def _value_of(node: fx.Node) -> Any:
    """Something with the shape and dtype of the node's value; the first choice makes no fake tensor."""
    meta = node.meta
    if "tensor_meta" in meta:
        return meta["tensor_meta"]
    return meta["val"] if "val" in meta else dict.get(meta, "example_value")


def _name_of(target: Any) -> str:
    if isinstance(target, (str, torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(target)
    name = getattr(target, "__name__", type(target).__name__)
    module = getattr(target, "__module__", None)
    return name if module in (None, "builtins") else f"{str(module).removeprefix('_')}.{name}"


def _plain(value: Any) -> Any:
    """Nodes become their names, and what only torch could unpickle becomes text."""
    if value is None or type(value) in (bool, int, float, complex, str):
        return value
    if isinstance(value, fx.Node):
        return value.name
    if isinstance(value, (tuple, list)):
        items = [_plain(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return str(value).removeprefix("torch.")
    return str(value)
