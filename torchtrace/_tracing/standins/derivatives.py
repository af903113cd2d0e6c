"""What `torch.func`'s `vjp`, `jvp`, `jacrev`, `jacfwd` and `hessian` are built on."""

from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import eager_transforms
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from torchtrace._fx import transforms
from torchtrace._tracing.standins.intrinsics import (
    draw_count,
    evaluate,
    parameter,
    stands_in_for,
    subgraph,
    unsupported,
    write_count,
)

Function = Callable[..., Any]


def flatten_tensors(tree: Any) -> tuple[tuple[torch.Tensor, ...], pytree.TreeSpec]:
    leaves, spec = pytree.tree_flatten(tree)
    if not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        unsupported("something that is not a tensor where torch.func expects one")
    return tuple(leaves), spec


class _Differentiated:
    """A function of some of its arguments, as a subgraph that returns flat outputs and auxiliary tensors."""

    def __init__(
        self, function: Function, args: tuple[Any, ...], argnums: Any, has_aux: bool, is_reverse: bool
    ) -> None:
        chosen = args if argnums is None else eager_transforms._slice_argnums(args, argnums, not is_reverse)
        self.inputs, self.input_spec = flatten_tensors(chosen)

        def run() -> tuple[Any, Any]:
            parameters = [parameter(each, is_reverse) for each in self.inputs]
            new = pytree.tree_unflatten(parameters, self.input_spec)
            if is_reverse and isinstance(argnums, int):
                new = (new,)
            result = function(
                *(new if argnums is None else eager_transforms._replace_args(args, new, argnums))
            )
            if write_count(parameters):
                unsupported("a function that writes to what it is differentiated by")
            if has_aux and not (isinstance(result, tuple) and len(result) == 2):
                unsupported("has_aux for a function that returns no pair")
            outputs, output_spec = flatten_tensors(result[0] if has_aux else result)
            aux, aux_spec = flatten_tensors(result[1] if has_aux else ())
            return (outputs, aux), (output_spec, aux_spec, len(outputs))

        self.body, self.free, (self.output_spec, self.aux_spec, self.count) = subgraph(
            run, (), is_reverse or torch.is_grad_enabled(), True
        )


def _modes() -> tuple[bool, ...]:
    return (
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
    )


@stands_in_for(eager_transforms._vjp_with_argnums)
def vjp(function: Function, *primals: Any, argnums: Any = None, has_aux: bool = False) -> Any:
    """A graph can't hold what autograd has saved, so the function runs again for each product."""
    draws = draw_count()
    traced = _Differentiated(function, primals, argnums, has_aux, is_reverse=True)
    operands = [*traced.inputs, *traced.free]
    if draw_count() != draws:
        unsupported("a function under torch.func.vjp that draws random numbers")
    results = transforms.vjp(traced.body, traced.inputs, traced.free)
    state = write_count(operands), _modes()

    def pull_back(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        flat, spec = flatten_tensors(cotangents)
        if spec != traced.output_spec or not retain_graph or (write_count(operands), _modes()) != state:
            unsupported("this use of the function from torch.func.vjp")
        gradients = transforms.pull_back(traced.body, traced.inputs, traced.free, flat, create_graph)
        return pytree.tree_unflatten(gradients, traced.input_spec)

    outputs = pytree.tree_unflatten(results[: traced.count], traced.output_spec)
    aux = pytree.tree_unflatten(results[traced.count :], traced.aux_spec)
    return (outputs, pull_back, aux) if has_aux else (outputs, pull_back)


def _load_forward_formulas() -> None:
    """As the first dual tensor would, at a moment when the tensors that this makes have no data."""
    if forward_ad._current_level < 0:
        with forward_ad.dual_level():
            forward_ad.make_dual(torch.zeros(()), torch.zeros(()))


@stands_in_for(eager_transforms._jvp_with_argnums)
def jvp(
    function: Function, primals: Any, tangents: Any, argnums: Any, *, strict: bool = False, has_aux: bool
) -> Any:
    if not isinstance(primals, tuple):
        unsupported("primals that are not a tuple")
    traced = _Differentiated(function, primals, argnums, has_aux, is_reverse=False)
    directions, spec = flatten_tensors(tangents)
    if spec != traced.input_spec:
        unsupported("tangents of another structure than the primals")
    evaluate(_load_forward_formulas)
    results = transforms.jvp(traced.body, traced.inputs, traced.free, directions, strict)
    outputs, derivatives = (pytree.tree_unflatten(each, traced.output_spec) for each in results[:2])
    aux = pytree.tree_unflatten(results[2:], traced.aux_spec)
    return (outputs, derivatives, aux) if has_aux else (outputs, derivatives)
