"""The targets of the nodes that run autograd's engine. No tensor that they reach has a hook.

A graph leaves `.grad` to the rewritten code, which assigns it afterwards as it does any other attribute.
"""

from collections.abc import Sequence

import torch

Tensors = Sequence[torch.Tensor]


def backward(
    outputs: Tensors, tangents: Tensors, leaves: Tensors, sums: Sequence[torch.Tensor | None], retains: bool
) -> tuple[torch.Tensor | None, ...]:
    """Adds each leaf's gradient to its sum. For a leaf that has none, it returns the new `.grad`."""
    before = [leaf.grad for leaf in leaves]
    try:
        for leaf, total in zip(leaves, sums, strict=True):
            leaf.grad = total
        torch.autograd.backward(outputs, tangents, retains, inputs=leaves)
        return tuple(leaf.grad if total is None else None for leaf, total in zip(leaves, sums, strict=True))
    finally:
        for leaf, gradient in zip(leaves, before, strict=True):
            leaf.grad = gradient


def grad(
    outputs: Tensors, tangents: Tensors, inputs: Tensors, retains: bool, creates_graph: bool
) -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(outputs, inputs, tangents, retains, creates_graph, allow_unused=True)


def drop(leaf: torch.Tensor) -> None:
    """Frees a gradient when eager would. The program replaces it unseen, so doing this twice is harmless."""
    leaf.grad = None
