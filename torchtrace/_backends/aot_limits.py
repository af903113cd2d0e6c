"""The graphs and calls that AOTAutograd would get wrong. They run uncompiled."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torchtrace import _C
from torchtrace._fx.subgraphs import with_direct_calls


def _name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call_") else ""


def _may_require_grad(node: fx.Node) -> bool:
    return bool(getattr(node.meta.get("tensor_meta"), "requires_grad", True))


def needs_eager_autograd(gm: fx.GraphModule) -> bool:
    """Compiled, a graph is one autograd node, which makes no leaves or inference tensors."""
    for node in gm.graph.nodes:
        name = _name_of(node)
        if name in ("requires_grad_", "set_inference_mode") or node.kwargs.get("requires_grad"):
            return True
        # Outside grad mode, oneDNN's kernel does not return the workspace that its backward needs.
        if name == "lstm" and any(map(_may_require_grad, node.users)):
            return True
    return False


def where_valid(
    compiled: Callable[..., Any], gm: fx.GraphModule, example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Calls `gm` instead of `compiled` when an assumption fails. Checks only those that the graph needs."""
    tensors = [at for at, example in enumerate(example_inputs) if isinstance(example, torch.Tensor)]
    written = tuple(gm.meta.get("written_inputs", tensors))
    uses_offsets = any("as_strided" in _name_of(node) for node in gm.graph.nodes)
    outputs = gm.graph.output_node().all_input_nodes
    has_history = any(example_inputs[position].requires_grad for position in tensors)
    saves_tensors = has_history and any(map(_may_require_grad, outputs))
    if not (written or uses_offsets or saves_tensors):
        return compiled
    uncompiled = with_direct_calls(gm)
    saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks

    def run_compiled_if_valid(*inputs: Any) -> Any:
        if (
            (written and _C.writes_to_shared_memory(inputs, written))
            or (uses_offsets and any(inputs[position].storage_offset() for position in tensors))
            # A checkpoint may recompute in eager, and expects the same tensors to be saved again.
            or (saves_tensors and saved_tensors_hooks(True))
        ):
            return uncompiled.forward(*inputs)
        return compiled(*inputs)

    return run_compiled_if_valid
