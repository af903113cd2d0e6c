"""Graphs as `torch.fx` has them: building one, its metadata, and the targets of its nodes."""

from collections.abc import Callable

# Sizes, strides, dtype, device, requires_grad, is_leaf, is_inference, is_conj, is_neg.
TensorFacts = tuple[tuple[int, ...], tuple[int, ...], str, str, bool, bool, bool, bool, bool]
TensorReader = Callable[[int], TensorFacts | None]  # takes the id of a node
