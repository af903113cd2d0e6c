"""PyTorch's higher-order operators. Their functions become subgraphs, given what they close over."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from torchtrace._tracing.standins import REGION, higher_order
from torchtrace._tracing.standins.intrinsics import (
    given,
    is_constant,
    operation,
    parameter,
    stands_in_for,
    subgraph,
    unsupported,
    write_count,
)

Function = Callable[..., Any]


def _trace(function: Function, examples: Sequence[Any], shared: Sequence[Any], finish: Function) -> Any:
    """A subgraph that takes tensors like the examples, and then the shared values."""

    def run() -> Any:
        parameters = [parameter(each, each.requires_grad) for each in examples]
        for value in shared:
            given(value)
        operands = [*parameters, *shared]
        writes = write_count(operands)
        result = function(*parameters)
        if write_count(operands) != writes:
            unsupported("a write to an operand of a higher-order operator")
        return finish(result)

    body, free, structure = subgraph(run, (), torch.is_grad_enabled(), False)
    if not all(isinstance(value, (torch.Tensor, int)) for value in free):
        unsupported("a float that changes, in a function of a higher-order operator")
    return body, free, structure


def _trace_all(
    functions: Sequence[tuple[Function, Function]], examples: Sequence[Any], operands: Sequence[Any] = ()
) -> tuple[list[GraphModule], tuple[Any, ...], list[Any]]:
    """The subgraphs of one operator all take the same operands, which a first trace of each finds."""
    shared = list(operands)
    for function, finish in functions:
        shared += _trace(function, examples, shared, finish)[1]
    traced = [_trace(function, examples, shared, finish) for function, finish in functions]
    return [body for body, _, _ in traced], tuple(shared), [structure for _, _, structure in traced]


def _flat(result: Any) -> tuple[tuple[torch.Tensor, ...], pytree.TreeSpec]:
    leaves, structure = pytree.tree_flatten(result)
    _require_tensors(leaves)
    return tuple(leaves), structure


def _single(result: Any) -> tuple[torch.Tensor, None]:
    _require_tensors([result])
    return result, None


def _require_tensors(values: Sequence[Any]) -> None:
    if not values or not all(isinstance(value, torch.Tensor) for value in values):
        unsupported("something that is not a tensor, going into or out of a higher-order operator")


@stands_in_for(higher_order("cond"))
def cond(self: Any, predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    if is_constant(predicate):
        return (if_true if predicate else if_false)(*operands)
    if not isinstance(operands, (tuple, list)) or (
        isinstance(predicate, torch.Tensor) and predicate.numel() != 1
    ):
        unsupported("these arguments of torch.cond")
    _require_tensors([predicate, *pytree.tree_leaves(operands)])
    branches = [(lambda: if_true(*operands), _flat), (lambda: if_false(*operands), _flat)]
    bodies, shared, (structure, other) = _trace_all(branches, (), pytree.tree_leaves(operands))
    if structure != other:
        unsupported("branches of torch.cond that return different structures")
    return pytree.tree_unflatten(operation(self, predicate, *bodies, shared), structure)


@stands_in_for(higher_order("while_loop"))
def while_loop(self: Any, test: Function, body: Function, carried: Sequence[Any], others: Any, /) -> Any:
    _require_tensors(carried)
    functions = [(lambda *each: test(*each, *others), _single), (lambda *each: body(*each, *others), _flat)]
    bodies, shared, (_, structure) = _trace_all(functions, carried)
    return pytree.tree_unflatten(operation(self, *bodies, tuple(carried), shared), structure)


@stands_in_for(higher_order("scan"))
def scan(self: Any, combine: Function, init: Sequence[Any], xs: Sequence[Any], additional_inputs: Any) -> Any:
    examples = [*init, *(each.select(0, 0) for each in xs)]
    (body,), shared, (structure,) = _trace_all(
        [(lambda *each: combine(*each, *additional_inputs), _flat)], examples
    )
    return pytree.tree_unflatten(operation(self, body, list(init), list(xs), shared), structure)


@stands_in_for(higher_order("flex_attention"))
def flex_attention(
    self: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Function,
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
) -> Any:
    places = [query.new_empty((), dtype=torch.int64)] * 4
    score = query.new_empty((), dtype=torch.promote_types(query.dtype, torch.float32))
    scoring, for_scores, _ = _trace(score_mod, [score, *places], (), _single)
    masking, for_mask, _ = _trace(block_mask[-1], places, (), _single)
    blocks = (*block_mask[:-1], masking)
    return operation(self, query, key, value, scoring, blocks, scale, kernel_options, for_scores, for_mask)


@stands_in_for(REGION)
def compile_region(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
