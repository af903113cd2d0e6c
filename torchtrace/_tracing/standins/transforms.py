"""PyTorch's functions that take a function. It becomes a subgraph, and one node runs the real transform."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch._functorch import eager_transforms
from torch._functorch import vmap as batching
from torch.utils import _pytree as pytree

from torchtrace._fx import transforms
from torchtrace._tracing.standins.derivatives import flatten_tensors
from torchtrace._tracing.standins.intrinsics import (
    evaluate,
    is_made_inside,
    parameter,
    stands_in_for,
    subgraph,
    unsupported,
)

Function = Callable[..., Any]
_unseen_by_modes = torch._C.DisableTorchFunction


def _import_for_checkpoint() -> None:
    """As its first call would, at a moment when the tensors that modules make have no data."""
    importlib.import_module("torch._dynamo")


_CHECKPOINT_OPTIONS = ("preserve_rng_state", "determinism_check", "early_stop", "respect_saved_tensors_hooks")


@stands_in_for(torch.utils.checkpoint.checkpoint)
def checkpoint(function: Function, /, *args: Any, use_reentrant: bool | None = None, **kwargs: Any) -> Any:
    if use_reentrant is not False or "context_fn" in kwargs or kwargs.pop("debug", False):
        unsupported("checkpoint() that is reentrant, or has context_fn or debug")
    options = {name: kwargs.pop(name) for name in _CHECKPOINT_OPTIONS if name in kwargs}
    if not torch.is_grad_enabled() and not options:
        return function(*args, **kwargs)

    def run() -> tuple[Any, Any]:
        # What the function merely passes on keeps its identity.
        leaves, spec = pytree.tree_flatten(function(*args, **kwargs), lambda part: not is_made_inside(part))
        made = [
            at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and is_made_inside(leaf)
        ]
        outputs = tuple(leaves[at] for at in made) or None  # A node can't stand for an empty tuple.
        return outputs, ([None if at in made else leaf for at, leaf in enumerate(leaves)], made, spec)

    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    body, free, (leaves, made, spec) = subgraph(run, tensors, torch.is_grad_enabled(), False)
    evaluate(_import_for_checkpoint)
    outputs = transforms.checkpoint(body, tensors, free, **options)
    for at, output in zip(made, outputs or (), strict=True):
        leaves[at] = output
    return pytree.tree_unflatten(leaves, spec)


@stands_in_for(batching.vmap_impl)
def vmap(
    function: Function,
    in_dims: Any,
    out_dims: Any,
    randomness: str,
    chunk_size: int | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    _, dims, leaves, spec = batching._process_batched_inputs(in_dims, args, function)

    def run() -> tuple[Any, Any]:
        pairs = zip(leaves, dims, strict=True)
        with _unseen_by_modes():
            samples = [leaf if dim is None else parameter(leaf.select(dim, 0), False) for leaf, dim in pairs]
        return flatten_tensors(function(*pytree.tree_unflatten(samples, spec), **kwargs))

    body, free, result_spec = subgraph(run, (), torch.is_grad_enabled(), True)
    result_dims = pytree._broadcast_to_and_flatten(out_dims, result_spec)
    if result_dims is None:
        unsupported("out_dims of another structure than the result")
    evaluate(batching.lazy_load_decompositions)
    with _unseen_by_modes():
        results = transforms.vmap(
            body,
            [leaf for leaf, dim in zip(leaves, dims, strict=True) if dim is not None],
            free,
            in_dims=tuple(dim for dim in dims if dim is not None),
            out_dims=tuple(result_dims),
            randomness=randomness,
            chunk_size=chunk_size,
        )
    return pytree.tree_unflatten(results, result_spec)


@stands_in_for(eager_transforms.grad_and_value_impl)
def grad_and_value(
    function: Function, argnums: Any, has_aux: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    inputs, spec = flatten_tensors(eager_transforms._slice_argnums(args, argnums, as_tuple=False))

    def run() -> tuple[Any, Any]:
        chosen = pytree.tree_unflatten([parameter(each, True) for each in inputs], spec)
        all_args = list(args)
        for position, value in (
            [(argnums, chosen)] if isinstance(argnums, int) else zip(argnums, chosen, strict=True)
        ):
            all_args[position] = value
        result = function(*all_args, **kwargs)
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            unsupported("has_aux for a function that returns no pair")
        aux, aux_spec = flatten_tensors(result[1] if has_aux else ())
        return (result[0] if has_aux else result, aux), aux_spec

    body, free, aux_spec = subgraph(run, (), True, True)
    gradients, value, *aux = transforms.grad_and_value(body, inputs, free)
    gradients = pytree.tree_unflatten(gradients, spec)
    return gradients, (value, pytree.tree_unflatten(aux, aux_spec)) if has_aux else value
