"""The graphs and calls that AOTAutograd would get wrong. They run uncompiled."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torchtrace import _C
from torchtrace._fx.subgraphs import with_direct_calls

_VIEWS = (
    "flatten",
    "getitem",
    "narrow",
    "permute",
    "select",
    "squeeze",
    "t",
    "transpose",
    "unsqueeze",
    "view",
)
_WRITING_OPERATORS = ("iadd", "imul", "isub", "itruediv", "setitem")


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


def has_unusual_writes(gm: fx.GraphModule) -> bool:
    """Functionalization counts a write through `.data` in the version, and refuses one to windows."""
    nodes = list(gm.graph.nodes)
    reads_data = any(node.target is getattr and node.args[1] == "data" for node in nodes)
    return (reads_data and bool(gm.meta.get("written_inputs"))) or any(
        _name_of(node) == "unfold" and _is_written(node) for node in nodes
    )


def _is_written(view: fx.Node) -> bool:
    reached = [view]
    for node in reached:
        if any(_writes_first_argument(user) and user.args[:1] == (node,) for user in node.users):
            return True
        reached += [user for user in node.users if _name_of(user) in _VIEWS and user not in reached]
    return False


def _writes_first_argument(node: fx.Node) -> bool:
    name = _name_of(node)
    return name.endswith("_") or name in _WRITING_OPERATORS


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
    ints = [at for at, example in enumerate(example_inputs) if type(example) is int]
    if not (written or uses_offsets or saves_tensors or ints):
        return compiled
    uncompiled = with_direct_calls(gm)
    saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks

    def run_compiled_if_valid(*inputs: Any) -> Any:
        if (
            (written and _C.writes_to_shared_memory(inputs, written))
            or (uses_offsets and any(inputs[position].storage_offset() for position in tensors))
            or (ints and any(not -(2**63) <= inputs[position] < 2**63 for position in ints))
            # A checkpoint may recompute in eager, and expects the same tensors to be saved again.
            or (saves_tensors and saved_tensors_hooks(True))
        ):
            return uncompiled.forward(*inputs)
        return compiled(*inputs)

    return run_compiled_if_valid
