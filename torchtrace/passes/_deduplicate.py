"""Rewrites an FX graph to share the regions that `csrc/passes/deduplicate.cpp` finds."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torchtrace import _C
from torchtrace._fx.builder import recompile_later
from torchtrace.passes._evidence import Evidence, stored_value, symbolic_layout, symbols_in
from torchtrace.passes._order import make_moves


def deduplicate(gm: fx.GraphModule) -> fx.GraphModule:
    """Make each repeated region of `gm` one submodule, called through `invoke_subgraph`. Returns `gm`.

    Copies must agree in their operations, constants, wiring, tensor metadata and modes. What could change
    the graph's meaning stays outside; `TORCHTRACE_LOGS=dedup` tells what and why.

        model = torchtrace.optimize("inductor", passes=[passes.deduplicate])(model)
    """
    if not isinstance(gm, fx.GraphModule):
        raise TypeError(f"deduplicate needs a torch.fx.GraphModule, got {type(gm).__name__}")
    evidence = Evidence(gm.graph)
    first_number = _first_free_number(gm)
    regions, moves = _C.find_shared_regions(evidence, first_number)
    if not regions:
        return gm
    make_moves(evidence.nodes, moves)
    rewriter = _Rewriter(gm, evidence)
    for number, (copies, inputs, outputs) in enumerate(regions, first_number):
        rewriter.share(f"subgraph_{number}", copies, inputs, outputs)
    recompile_later(gm)
    return gm


def _first_free_number(gm: fx.GraphModule) -> int:
    names = (re.fullmatch(r"subgraph_(\d+)", name) for name in dir(gm))
    return max((int(name[1]) + 1 for name in names if name), default=0)


def _has_example(node: fx.Node) -> bool:
    return node.op == "get_attr" or "val" in node.meta or "example_value" in node.meta


class _Symbols:
    """Nodes for the symbols in a graph's sizes.

    Inductor can't solve for a symbol that a body gets only within a formula, such as `2*s0`, so each symbol
    of a body's operands is passed as an operand too.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.inputs: list[fx.Node] = graph.find_nodes(op="placeholder")
        self.nodes = {_expression_of(stored_value(node)): node for node in reversed(self.inputs)}

    def needed_by(self, operands: list[fx.Node]) -> list[fx.Node]:
        needed = set().union(*map(symbols_in, operands))
        needed -= {_expression_of(stored_value(node)) for node in operands}
        found = (self.nodes.get(symbol) or self.read(symbol) for symbol in sorted(needed, key=str))
        return [node for node in found if node is not None]

    def read(self, symbol: Any) -> fx.Node | None:
        for tensor in self.inputs:
            for method, numbers in zip(("size", "stride"), symbolic_layout(tensor) or (), strict=False):
                for dim, number in enumerate(numbers):
                    if _expression_of(number) != symbol:
                        continue
                    with self.graph.inserting_after(self.inputs[-1]):
                        node = self.nodes[symbol] = self.graph.call_method(method, (tensor, dim))
                    node.meta["val" if "val" in tensor.meta else "example_value"] = number
                    return node
        return None


def _expression_of(value: Any) -> Any:
    return value.node.expr if isinstance(value, torch.SymInt) else None


class _Rewriter:
    def __init__(self, gm: fx.GraphModule, evidence: Evidence) -> None:
        self.gm = gm
        self.graph = gm.graph
        # By position in the original graph. A region's output gives way to the node that unpacks it.
        self.nodes = list(evidence.nodes)
        self.symbols = _Symbols(gm.graph) if evidence.is_symbolic else None

    def share(self, name: str, copies: list[list[int]], inputs: list[list[int]], outputs: list[int]) -> None:
        parameters = self.nodes_at(inputs[0])
        sizes = self.symbols.needed_by(parameters) if self.symbols else []
        self.gm.add_module(name, self.make_body(self.nodes_at(copies[0]), parameters + sizes, outputs))
        # PyTorch traces a body once for each identifier, which is right only for operands known to be alike.
        are_alike = all(_has_example(self.nodes[position]) for each in inputs for position in each)
        for index, (copy, positions) in enumerate(zip(copies, inputs, strict=True)):
            identifier = name if are_alike else f"{name}_call_{index}"
            self.replace(copy, (name, identifier), self.nodes_at(positions) + sizes, outputs)

    def nodes_at(self, positions: list[int]) -> list[fx.Node]:
        return [self.nodes[position] for position in positions]

    def make_body(
        self, members: list[fx.Node], parameters: list[fx.Node], outputs: list[int]
    ) -> fx.GraphModule:
        body = fx.Graph()
        twins: dict[fx.Node, fx.Node] = {}
        for index, parameter in enumerate(parameters):
            twins[parameter] = body.placeholder(f"operand_{index}")
            twins[parameter].meta = parameter.meta.copy()

        def twin_of(node: fx.Node) -> fx.Node:
            if node not in twins:  # A constant that the module holds.
                twins[node] = body.node_copy(node)
            return twins[node]

        for member in members:
            twins[member] = body.node_copy(member, twin_of)
        body.output(tuple(twins[members[slot]] for slot in outputs))
        return fx.GraphModule(self.gm, body)

    def replace(
        self, copy: list[int], names: tuple[str, str], operands: Sequence[fx.Node], outputs: list[int]
    ) -> None:
        path, identifier = names
        members = self.nodes_at(sorted(copy))
        inside = set(members)
        with self.graph.inserting_before(members[-1]):
            body = self.graph.create_node("get_attr", path)
            call = self.graph.call_function(
                torch.ops.higher_order.invoke_subgraph, (body, identifier, *operands)
            )
            _describe_call(call, members[-1], [self.nodes[copy[slot]] for slot in outputs])
            for index, slot in enumerate(outputs):
                output = self.nodes[copy[slot]]
                if inside.issuperset(output.users):
                    continue
                item = self.nodes[copy[slot]] = self.graph.call_function(operator.getitem, (call, index))
                item.meta = output.meta
                output.replace_all_uses_with(item)
        for member in reversed(members):
            self.graph.erase_node(member)


def _describe_call(call: fx.Node, last: fx.Node, outputs: list[fx.Node]) -> None:
    for key in ("stack_trace", "nn_module_stack"):
        if key in last.meta:
            call.meta[key] = last.meta[key]
    for key in ("val", "example_value"):
        values = tuple(dict.get(output.meta, key) for output in outputs)
        if all(value is not None for value in values):
            call.meta[key] = values
