"""What is called on tensors without data, in place of a target that can't be. Only the metadata counts."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torchtrace._fx import data

Tensors = Sequence[torch.Tensor]


def _layouts(tensors: Tensors) -> list[object]:
    return [(each.shape, each.stride(), each.dtype, each.device) for each in tensors]


def _results(like: Tensors, *operands: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    """As an autograd Function's, which all have a history if any operand has."""
    needs_grad = torch.is_grad_enabled() and any(
        getattr(each, "requires_grad", False) for group in operands for each in group
    )
    results = tuple(torch.empty_like(each) for each in like)
    if _layouts(results) != _layouts(like):
        raise ValueError("a result is not dense")
    if not needs_grad:
        return results
    return tuple(each.requires_grad_().clone() if each.is_floating_point() else each for each in results)


def _memory_of(tensor: torch.Tensor) -> int:
    identity: int = torch._C._storage_id(tensor)  # type: ignore[attr-defined]
    return identity


def _run_purely(body: GraphModule, *operands: Any) -> Any:
    """In eager, PyTorch refuses a body that returns an operand, a view of one, or one result twice."""
    results = body.forward(*operands)
    tensors = results if isinstance(results, tuple) else (results,)
    others = [each for each in operands if isinstance(each, torch.Tensor)]
    for result in tensors:
        if any(_memory_of(result) == _memory_of(other) for other in others):
            raise ValueError("a result shares memory with an operand or another result")
        others.append(result)
    return results


def _cond(predicate: Any, if_true: GraphModule, if_false: GraphModule, operands: Sequence[Any]) -> Any:
    one, other = _run_purely(if_true, *operands), _run_purely(if_false, *operands)
    if _layouts(one) != _layouts(other):
        raise ValueError("the results of the two branches are not alike")
    return _results(one, operands)


def _while_loop(test: GraphModule, body: GraphModule, carried: Tensors, others: Sequence[Any]) -> Any:
    goes_on = test.forward(*carried, *others)
    if goes_on.dim() or goes_on.dtype != torch.bool:
        raise ValueError("the condition is not one bool")
    if _layouts(_run_purely(body, *carried, *others)) != _layouts(carried):
        raise ValueError("the body's results are not like what it is given")
    return _results(carried, carried, others)


def _scan(combine: GraphModule, initial: Tensors, sequences: Tensors, others: Sequence[Any]) -> Any:
    results = _run_purely(combine, *initial, *(each[0] for each in sequences), *others)
    carried, steps = results[: len(initial)], results[len(initial) :]
    if _layouts(carried) != _layouts(initial):
        raise ValueError("what is carried on is not like what it starts from")
    stacked = [each.new_empty((sequences[0].shape[0], *each.shape)) for each in steps]
    return _results([*carried, *stacked], initial, sequences, others)


def _flex_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any) -> Any:
    order = [*sorted(range(3), key=lambda dim: (query.stride(dim), dim), reverse=True), 3]
    sizes = (*query.shape[:3], value.shape[3])
    output = query.new_empty([sizes[dim] for dim in order]).permute([order.index(dim) for dim in range(4)])
    statistic = query.new_empty(sizes[:3], dtype=torch.promote_types(query.dtype, torch.float32))
    output, total = _results([output, statistic], (query, key, value), rest[-2])
    return output, total, statistic


def _replace(tensor: torch.Tensor, new: torch.Tensor) -> None:
    tensor.data.copy_(new.data)


_PURE_KINDS = re.compile(
    r"aten::(?!warn$|manual_seed$|save$|wait$|backward$|grad$|set_grad_enabled$)\w+"
    r"|prim::(Constant|If|Loop|ListConstruct|ListUnpack|TupleConstruct|TupleUnpack|TupleIndex|NumToTensor"
    r"|RaiseException|Uninitialized|unchecked_cast|device|dtype|max|min|abs)"
)


def _is_pure(block: Any) -> bool:
    return all(
        _PURE_KINDS.fullmatch(node.kind()) and all(map(_is_pure, node.blocks())) for node in block.nodes()
    )


def _scripted(function: Any) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        parameters = function.schema.arguments
        if not _is_pure(function.inlined_graph) or any(isinstance(each, (list, dict)) for each in args):
            raise ValueError("the scripted function may have effects")
        rest = [kwargs.get(each.name, each.default_value) for each in parameters[len(args) :]]
        # The function's own executor would remember these tensors, and may have fused kernels.
        twin = torch._C._create_function_from_graph(function.name, function.inlined_graph)
        with torch.jit.optimized_execution(False):
            return twin(*args, *rest)

    return run


_OF_OPERATORS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "flex_attention": _flex_attention,
}


def substitute_for(target: Any) -> Any:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return _OF_OPERATORS.get(target.name(), target)
    return _replace if target is data.replace else _scripted(target)
