"""Numbers that the guards compute from sizes; see `formula_of` in csrc/frame/whole.cpp."""

import operator
from typing import Any

import torch
from torch import fx


def function_of(formula: list[Any]) -> Any:
    """`operator.add` for `int.__add__`, which would take no symbol."""
    function = formula[0]
    is_slot = getattr(function, "__objclass__", None) in (int, float)
    return getattr(operator, function.__name__, function) if is_slot else function


class Computations:
    """An exported graph has no guards, so it computes those numbers itself, before all else."""

    def __init__(self, graph: fx.Graph, inputs: list[Any]) -> None:
        self._graph, self._inputs = graph, inputs
        self._start = next(node for node in graph.nodes if node.op != "placeholder")
        self._nodes: dict[int, Any] = {}

    def replace_inputs(self, formulas: dict[int, Any]) -> None:
        """By their positions."""
        placeholders = self._graph.find_nodes(op="placeholder")
        for place in sorted(formulas, reverse=True):
            placeholders[place].replace_all_uses_with(self.node_for(formulas[place]))
            self._graph.erase_node(placeholders[place])
            del self._inputs[place]

    def node_for(self, formula: Any) -> Any:
        if type(formula) is tuple and len(formula) == 1:
            return formula[0]
        if id(formula) not in self._nodes:
            if type(formula) is tuple:
                call = (
                    "call_method",
                    formula[1],
                    (placeholder_for(formula[0], self._graph, self._inputs), formula[2]),
                )
            else:
                call = "call_function", function_of(formula), tuple(map(self.node_for, formula[1:]))
            with self._graph.inserting_before(self._start):
                self._nodes[id(formula)] = self._graph.create_node(*call)
        return self._nodes[id(formula)]


def placeholder_for(tensor: torch.Tensor, graph: fx.Graph, inputs: list[Any]) -> fx.Node:
    """A new one if no operation has touched the tensor."""
    for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
        if value is tensor:
            return node  # type: ignore[no-any-return]
    inputs.append(tensor)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        return graph.placeholder(f"untouched_{len(inputs)}")
