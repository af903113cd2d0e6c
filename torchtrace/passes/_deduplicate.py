"""Rewrites an FX graph to share the regions that `csrc/passes/deduplicate.cpp` finds."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torchtrace import _C
from torchtrace.passes._evidence import Evidence, stored_value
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
    rewriter = _Rewriter(gm, evidence.nodes)
    for number, (copies, inputs, outputs) in enumerate(regions, first_number):
        rewriter.share(f"subgraph_{number}", copies, inputs, outputs)
    gm.recompile()
    return gm


def _first_free_number(gm: fx.GraphModule) -> int:
    names = (re.fullmatch(r"subgraph_(\d+)", name) for name in dir(gm))
    return max((int(name[1]) + 1 for name in names if name), default=0)


def _has_example(node: fx.Node) -> bool:
    return node.op == "get_attr" or "val" in node.meta or "example_value" in node.meta


def _symbols_in(value: Any) -> set[Any]:
    is_tensor = isinstance(value, torch.Tensor)
    numbers = (*value.shape, *value.stride()) if is_tensor else (value,)
    formulas = (number.node.expr for number in numbers if isinstance(number, torch.SymInt))
    return {symbol for formula in formulas for symbol in formula.free_symbols}


class _Rewriter:
    def __init__(self, gm: fx.GraphModule, nodes: list[fx.Node]) -> None:
        self.gm = gm
        self.graph = gm.graph
        # By position in the original graph. A region's output gives way to the node that unpacks it.
        self.nodes = list(nodes)
        self.size_inputs = [
            (stored_value(node).node.expr, node)
            for node in nodes
            if node.op == "placeholder" and isinstance(stored_value(node), torch.SymInt)
        ]

    def share(self, name: str, copies: list[list[int]], inputs: list[list[int]], outputs: list[int]) -> None:
        parameters = self.nodes_at(inputs[0])
        sizes = self.sizes_needed_by(parameters)
        self.gm.add_module(name, self.make_body(self.nodes_at(copies[0]), parameters + sizes, outputs))
        # PyTorch traces a body once for each identifier, which is right only for operands known to be alike.
        are_alike = all(_has_example(self.nodes[position]) for each in inputs for position in each)
        for index, (copy, positions) in enumerate(zip(copies, inputs, strict=True)):
            identifier = name if are_alike else f"{name}_call_{index}"
            self.replace(copy, (name, identifier), self.nodes_at(positions) + sizes, outputs)

    def nodes_at(self, positions: list[int]) -> list[fx.Node]:
        return [self.nodes[position] for position in positions]

    def sizes_needed_by(self, parameters: list[fx.Node]) -> list[fx.Node]:
        """Inductor can't solve for a symbol that a body only gets within a formula, such as `2*s0`."""
        if not self.size_inputs:
            return []
        symbols = set().union(*(_symbols_in(stored_value(node)) for node in parameters))
        return [node for symbol, node in self.size_inputs if symbol in symbols and node not in parameters]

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
