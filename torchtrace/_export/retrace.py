"""ATen graphs with free sizes or decompositions, for which `make_fx` runs our torch-level graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from torchtrace import _C
from torchtrace._export.aten_graph import Body, Input, Lowered, detach_new
from torchtrace._export.free_sizes import FreeSizes
from torchtrace._fx.origins import line_of
from torchtrace._fx.subgraphs import with_direct_calls


class _Run(Body):
    def __init__(self, gm: fx.GraphModule, free: FreeSizes) -> None:
        super().__init__(gm)
        self._free = free
        self._has_gradients = torch.is_grad_enabled()

    def run_node(self, node: fx.Node) -> Any:
        filename, line = line_of(node)
        with self._free.judging(f"{filename}:{line}" if filename else "", is_of_operator=True):
            result = super().run_node(node)
        # An ATen graph has no no_grad regions, so gradients are stopped where one is entered.
        operands = node.all_input_nodes
        has_history = any(getattr(each.meta.get("tensor_meta"), "requires_grad", False) for each in operands)
        if self._has_gradients and not torch.is_grad_enabled() and has_history:
            with self._set_current_node(node):
                return detach_new(result, [self.env[each] for each in operands])
        return result


def _functionally(function: Callable[..., tuple[Any, ...]], values: Sequence[Any]) -> tuple[Any, ...]:
    """An input that is written gets one final `copy_`."""
    with FunctionalTensorMode():
        wrapped = [None if each is None else FunctionalTensor.to_functional(each) for each in values]
        finals = [
            each.from_functional() if isinstance(each, FunctionalTensor) else each
            for each in (*wrapped, *function(*wrapped))
        ]
    stored = {
        id(final): value.copy_(final)
        for value, final in zip(values, finals, strict=False)
        if final is not value
    }
    return tuple(stored.get(id(each), each) for each in finals[len(values) :])


def retrace(
    gm: fx.GraphModule,
    operands: Sequence[Any],
    inputs: Sequence[Input],
    free: FreeSizes,
    decompositions: Mapping[Any, Any] | None,
) -> Lowered:
    """As `aten_graph.lower`."""
    places = {id(each.value): place for place, each in enumerate(inputs)}
    run = _Run(with_direct_calls(gm), free)

    def flat(*values: Any) -> tuple[Any, ...]:
        return tuple(
            run.forward(
                *(values[places[id(each)]] if isinstance(each, torch.Tensor) else each for each in operands)
            )
        )

    examples = [free.fake(each.value) if isinstance(each.value, torch.Tensor) else None for each in inputs]
    trace = make_fx(
        lambda *values: _functionally(flat, values),
        dict(decompositions or {}),
        tracing_mode="symbolic",
        _allow_non_fake_inputs=True,
    )
    with fx.traceback.preserve_node_meta():
        traced = _C.call_isolated(lambda: trace(*examples))
    traced.graph.eliminate_dead_code()

    graph, attributes = fx.Graph(), {}
    copies: dict[fx.Node, fx.Node] = {}
    placeholders = traced.graph.find_nodes(op="placeholder")
    for old, each in sorted(zip(placeholders, inputs, strict=True), key=lambda pair: pair[1].is_attribute):
        if each.is_attribute and not old.users:
            continue
        node = copies[old] = graph.create_node(
            "get_attr" if each.is_attribute else "placeholder", each.target
        )
        node.meta = old.meta | ({"parameter": each.parameter} if each.parameter else {})
        if each.is_attribute:
            attributes[each.target] = each.value
        else:
            node.target = node.name
    graph.output(tuple(graph.graph_copy(traced.graph, copies)))  # type: ignore[arg-type]
    attributes |= {
        node.target: getattr(traced, node.target) for node in traced.graph.find_nodes(op="get_attr")
    }
    stored_to = {
        node.args[0]
        for node in traced.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    }
    return Lowered(
        graph, attributes, [place for place, old in enumerate(placeholders) if old in stored_to], {}
    )
