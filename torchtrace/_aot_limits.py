"""The graphs and calls that AOTAutograd would get wrong. They run uncompiled."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torchtrace._subgraphs import with_direct_calls


def _name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call_") else ""


def needs_eager_autograd(gm: fx.GraphModule) -> bool:
    """Whether the graph makes leaves or inference tensors, which one compiled autograd node can't."""
    return any(
        _name_of(node) in ("requires_grad_", "set_inference_mode") or node.kwargs.get("requires_grad")
        for node in gm.graph.nodes
    )


def for_plain_memory(
    compiled: Callable[..., Any], gm: fx.GraphModule, example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Calls `compiled` where it can't matter how the inputs lie in memory, and `gm` otherwise."""
    tensors = [at for at, example in enumerate(example_inputs) if isinstance(example, torch.Tensor)]
    written = gm.meta.get("written_inputs", tensors)
    uses_offsets = any("as_strided" in _name_of(node) for node in gm.graph.nodes)
    if not written and not uses_offsets:
        return compiled
    uncompiled = with_direct_calls(gm)

    def run_if_plain(*inputs: Any) -> Any:
        if uses_offsets and any(inputs[position].storage_offset() for position in tensors):
            return uncompiled.forward(*inputs)
        storages = [inputs[position].untyped_storage()._cdata for position in tensors]
        if any(storages.count(inputs[position].untyped_storage()._cdata) > 1 for position in written):
            return uncompiled.forward(*inputs)
        return compiled(*inputs)

    return run_if_plain
