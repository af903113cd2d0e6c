"""The targets of the nodes that run a subgraph under one of PyTorch's transforms.

Each takes the subgraph, the operands that the transform has to see, and `free`: whatever else the
subgraph uses. A subgraph takes the former and then the latter.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch.fx import GraphModule

Tensors = Sequence[torch.Tensor]

# `apply` counts every argument as an input that needs a gradient, so the subgraph reaches `forward` this way.
_next_forward = threading.local()


def _forward(ctx: Any, *args: Any) -> Any:
    body, free = vars(_next_forward).pop("call")
    outputs, saved = body.forward(*free)
    for name, value in saved.items():
        setattr(ctx, name, value)
    return outputs


def with_traced_forward(function: Any) -> type:
    """An autograd Function whose forward is a subgraph. Its context and its backward are `function`'s."""
    twin: Any = type(function.__name__, (torch.autograd.Function,), {"forward": staticmethod(_forward)})
    twin._backward_cls = function._backward_cls
    twin._twin_of = function
    return twin  # type: ignore[no-any-return]


def autograd_function(body: GraphModule, function: Any, args: Sequence[Any], free: Sequence[Any]) -> Any:
    """`function` comes from `with_traced_forward`. The subgraph returns its outputs, and `vars(ctx)`."""
    _next_forward.call = body, free
    try:
        return function.apply(*args)
    finally:
        vars(_next_forward).clear()


def checkpoint(body: GraphModule, args: Tensors, free: Sequence[Any], /, **options: Any) -> Any:
    # A backend that traces this would not rewind the random state, and so recompute with other numbers.
    # AOTAutograd takes a tag instead, and replays the numbers itself.
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        from torch._higher_order_ops.wrap import tag_activation_checkpoint

        return tag_activation_checkpoint(body, *args, *free, use_reentrant=False)
    if torch._C._len_torch_dispatch_stack() or torch.jit.is_tracing():
        return body.forward(*args, *free)
    return torch.utils.checkpoint.checkpoint(
        lambda *saved: body.forward(*saved, *free), *args, use_reentrant=False, **options
    )


def vmap(body: GraphModule, batched: Tensors, free: Sequence[Any], /, **options: Any) -> Any:
    return torch.func.vmap(lambda *samples: body.forward(*samples, *free), **options)(*batched)


def grad_and_value(body: GraphModule, inputs: Tensors, free: Sequence[Any]) -> Any:
    """The subgraph returns a scalar and auxiliary tensors. This returns the gradients, and then those."""
    transformed = torch.func.grad_and_value(lambda wrapped: body.forward(*wrapped, *free), has_aux=True)
    gradients, (value, aux) = transformed(tuple(inputs))
    return gradients, value, *aux


def vjp(body: GraphModule, inputs: Tensors, free: Sequence[Any]) -> Any:
    """The subgraph returns outputs and auxiliary tensors, and this returns them all."""
    outputs, _, aux = _reverse(body, inputs, free)
    return *outputs, *aux


def pull_back(
    body: GraphModule, inputs: Tensors, free: Sequence[Any], cotangents: Tensors, create_graph: bool | None
) -> Any:
    return _reverse(body, inputs, free)[1](tuple(cotangents), create_graph=create_graph)


def _reverse(body: GraphModule, inputs: Tensors, free: Sequence[Any]) -> Any:
    return torch.func.vjp(lambda *wrapped: body.forward(*wrapped, *free), *inputs, has_aux=True)


def jvp(body: GraphModule, inputs: Tensors, free: Sequence[Any], tangents: Tensors, strict: bool) -> Any:
    """The subgraph is as for `vjp`. This returns the outputs, their derivatives, and the rest."""
    outputs, derivatives, *rest = torch.func.jvp(
        lambda *duals: body.forward(*duals, *free),
        tuple(inputs),
        tuple(tangents),
        strict=strict,
        has_aux=True,
    )
    return outputs, derivatives, *rest[0]


TARGETS = (autograd_function, checkpoint, vmap, grad_and_value, vjp, pull_back, jvp)
