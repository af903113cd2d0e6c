"""What the backends need in order to run `invoke_subgraph` right."""

import copy
from typing import Any

import torch
from torch import fx


def call_body(body: torch.nn.Module, identifier: str | None, *operands: Any) -> Any:
    return body.forward(*operands)


def _calls_in(graph: fx.Graph) -> list[fx.Node]:
    calls: list[fx.Node] = graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph)
    return calls


def with_direct_calls(gm: fx.GraphModule) -> fx.GraphModule:
    """A module that calls its subgraphs as plain functions; `gm` itself if it has none.

    PyTorch can't differentiate `invoke_subgraph` outside AOTAutograd.
    """
    if not _calls_in(gm.graph):
        return gm
    graph = copy.deepcopy(gm.graph)
    for call in _calls_in(graph):
        with graph.inserting_before(call):
            call.replace_all_uses_with(graph.call_function(call_body, call.args))
        graph.erase_node(call)
    direct = fx.GraphModule(gm, graph)
    for name, child in list(direct.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(direct, name, with_direct_calls(child))
    return direct


def inductor_settings(gm: fx.GraphModule) -> dict[str, Any]:
    """Inductor takes a subgraph's results to be distinct buffers, and overwrites one when it is done with it.

    But what AOTAutograd saves for the backward pass may be another result, or an operand.
    """
    return {"allow_buffer_reuse": False, "inplace_buffers": False} if _calls_in(gm.graph) else {}
