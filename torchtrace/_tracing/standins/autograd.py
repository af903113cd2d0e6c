"""`torch.autograd.Function`: the forward becomes a subgraph, and the backward stays the user's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import Function, FunctionCtx
from torch.utils import _pytree as pytree

from torchtrace._fx import transforms
from torchtrace._tracing.standins.intrinsics import (
    evaluate,
    is_made_inside,
    parameter,
    rehearse,
    stands_in_for,
    subgraph,
    unsupported,
)


class Context(FunctionCtx):
    """Takes note of what `forward` saves. FunctionCtx's methods all do so by setting an attribute."""

    __slots__ = ("needs_input_grad",)

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    def __getattr__(self, name: str) -> Any:
        if hasattr(Function, name):
            unsupported(f"ctx.{name}")
        raise AttributeError(name)

    def mark_dirty(self, *args: torch.Tensor) -> None:
        unsupported("ctx.mark_dirty")

    def set_materialize_grads(self, value: bool) -> None:
        if value is not True:
            unsupported("ctx.set_materialize_grads(False)")  # A compiled backward has every gradient.


def _with_defaults(forward: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, ...]:
    missing = forward.__code__.co_argcount - len(args)
    defaults = forward.__defaults__ or ()
    if hasattr(forward, "__wrapped__") or forward.__kwdefaults__ or missing > len(defaults):
        unsupported("these arguments for an autograd Function")
    return args + defaults[-missing:] if missing > 0 else args


def _rehearse_backward(function: Any, ctx: Context, outputs: tuple[Any, ...]) -> None:
    """A backend may trace the backward just once, so it has to be pure, and what it reads guarded."""

    def backward() -> None:
        gradients = [parameter(each, False) if isinstance(each, torch.Tensor) else None for each in outputs]
        later = Context(ctx.needs_input_grad)
        saved = vars(ctx).get("to_save", ())
        vars(later).update(vars(ctx), saved_tensors=saved, saved_variables=saved)
        function.backward(later, *gradients)

    rehearse(backward)


def _is_only_its_forward(function: Any, args: tuple[Any, ...]) -> bool:
    """Under torch.func: it is batched as its forward is, and has nothing to be differentiated by."""
    tensors = [each for each in pytree.tree_leaves(args) if isinstance(each, torch.Tensor)]
    return function.generate_vmap_rule and not any(
        each.is_floating_point() or each.is_complex() for each in tensors
    )


_APPLY = vars(Function)["apply"]  # a classmethod, which is written in C from torch 2.14


@stands_in_for(getattr(_APPLY, "__func__", _APPLY))
def apply(function: Any, /, *given: Any, **kwargs: Any) -> Any:
    if not kwargs and torch._C._are_functorch_transforms_active() and _is_only_its_forward(function, given):
        result = function.forward(*given)
        if isinstance(result, torch.Tensor) and not result.is_floating_point() and is_made_inside(result):
            function.setup_context(Context((False,) * len(given)), given, result)
            return result
    if kwargs or torch._C._are_functorch_transforms_active():
        unsupported("an autograd Function with keywords, or under torch.func")
    # PyTorch reads these from the class that it applies, which will be the twin.
    if any(getattr(function, name, False) for name in ("boxed_grads_call", "clear_saved_tensors_on_access")):
        unsupported("an autograd Function with its own way of passing tensors to backward")
    has_setup = function.setup_context is not Function.setup_context
    args = _with_defaults(function.forward, given) if has_setup else given
    tensors = [each if isinstance(each, torch.Tensor) else None for each in args]
    is_grad_enabled = torch.is_grad_enabled()

    def forward() -> tuple[Any, None]:
        ctx = Context(tuple(each is not None and each.requires_grad for each in tensors))
        if has_setup:
            result = function.forward(*args)
            function.setup_context(ctx, args, result)
        else:
            result = function.forward(ctx, *args)
        if is_grad_enabled and any(ctx.needs_input_grad):
            _rehearse_backward(function, ctx, result if isinstance(result, tuple) else (result,))
        return (result, vars(ctx)), None

    if torch.overrides.has_torch_function(tensors):
        unsupported("an autograd Function under __torch_function__")
    body, free, _ = subgraph(forward, (), False, False)
    twin = evaluate(transforms.with_traced_forward, function)
    return transforms.autograd_function(body, twin, tensors, free)
