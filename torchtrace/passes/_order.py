"""The order of a graph's nodes: what constrains it, and how to restore it."""

from collections.abc import Iterable, Mapping, Sequence

from torch import fx

from torchtrace import _C
from torchtrace.passes._evidence import Evidence

ExtraDeps = Mapping[fx.Node, Iterable[fx.Node]]

_NAMED_IN_A_CYCLE = 20


def effect_order(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """Map each node to the nodes that must come before it because of side effects.

    A write keeps its place among the uses of the same memory, through views too, and any two inputs may
    overlap. Random operations keep their order. Nothing crosses a change of grad or autocast mode, or a
    call whose effects are not known. Whatever follows by transitivity may be left out.

        deps = passes.effect_order(gm.graph)
        ...  # move nodes
        passes.stable_topological_sort(gm.graph, deps)
    """
    evidence = Evidence(_checked(graph))
    nodes = evidence.nodes
    order = zip(nodes, _C.effect_order(evidence), strict=True)
    return {node: [nodes[position] for position in before] for node, before in order if before}


def find_cycle(graph: fx.Graph, extra_deps: ExtraDeps | None = None) -> list[fx.Node] | None:
    """The nodes of a cycle, each of which must come before the next, or None if there is no cycle.

    `extra_deps` maps a node to the nodes that must come before it, besides its operands.

        assert passes.find_cycle(gm.graph, {first: [last]}) is not None
    """
    nodes = list(_checked(graph).nodes)
    return [nodes[position] for position in _C.find_cycle(_dependencies(nodes, extra_deps))] or None


def stable_topological_sort(graph: fx.Graph, extra_deps: ExtraDeps | None = None) -> None:
    """Reorder the graph in place so that each node follows its operands and its `extra_deps`.

    It moves as little as it can, and keeps the output last. If there is a cycle, it changes nothing and
    raises a `ValueError` that names the nodes.

        passes.stable_topological_sort(gm.graph, {late: [early]})
        gm.recompile()
    """
    nodes = list(_checked(graph).nodes)
    dependencies = _dependencies(nodes, extra_deps)
    others = [position for position, node in enumerate(nodes) if node.op != "output"]
    for node, before in zip(nodes, dependencies, strict=True):
        if node.op == "output":
            before += others
    moves = _C.sorting_moves(dependencies)
    if moves is None:
        names = [nodes[position].name for position in _C.find_cycle(dependencies)]
        shown = names if len(names) <= _NAMED_IN_A_CYCLE else [*names[:_NAMED_IN_A_CYCLE], "..."]
        raise ValueError(f"the graph has a cycle: {' -> '.join([*shown, names[0]])}")
    make_moves(nodes, moves)


def make_moves(nodes: Sequence[fx.Node], moves: Iterable[tuple[int, int]]) -> None:
    """Each move is the position of a node, and that of the node to put it after or -1 for the front."""
    for position, after in moves:
        node = nodes[position]
        follower = nodes[after].next if after >= 0 else next(iter(node.graph.nodes))
        if follower is not node:
            follower.prepend(node)


def _checked(graph: fx.Graph) -> fx.Graph:
    if not isinstance(graph, fx.Graph):
        hint = "; pass its .graph" if isinstance(graph, fx.GraphModule) else ""
        raise TypeError(f"expected a torch.fx.Graph, got {type(graph).__name__}{hint}")
    return graph


def _dependencies(nodes: Sequence[fx.Node], extra_deps: ExtraDeps | None) -> list[list[int]]:
    positions = {node: position for position, node in enumerate(nodes)}

    def position_of(node: fx.Node) -> int:
        if node not in positions:
            raise ValueError(f"{node!r} is not a node of this graph")
        return positions[node]

    dependencies = [list(map(position_of, node.all_input_nodes)) for node in nodes]
    for node, before in (extra_deps or {}).items():
        dependencies[position_of(node)] += map(position_of, before)
    return dependencies
