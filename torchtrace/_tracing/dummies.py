"""Tensors without data, whose `__torch_function__` only takes note. See torch_function.cpp in csrc/."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _Noted:
    """A handler's arguments, on their way back to the caller as its result."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.arguments = arguments


class _Assigned(BaseException):
    """Carries them out of an item assignment, which drops the handler's result."""


def _take_note(owner: object, /, *arguments: Any) -> _Noted:
    if arguments[0] is torch.Tensor.__setitem__:
        raise _Assigned(*arguments)
    return _Noted(arguments)


class _NotingMode(TorchFunctionMode):
    __torch_function__ = _take_note


@functools.cache
def overriding_class(index: int) -> type:
    return type(f"Noting{index}", (torch.Tensor,), {"__torch_function__": classmethod(_take_note)})


def tensor(cls: type[torch.Tensor], sizes: list[int], dtype: str, requires_grad: bool) -> torch.Tensor:
    data = torch.empty(sizes, dtype=getattr(torch, dtype), device="meta")
    return torch.Tensor._make_subclass(cls, data, requires_grad)


@functools.cache
def _first_equal(function: Callable[..., Any]) -> Callable[..., Any]:
    """`Tensor.shape.__get__` is made anew each time, and guards go by identity."""
    return function


def handler_arguments(
    callee: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None,
    has_mode: bool,
    has_subclasses: bool,
) -> tuple[Any, ...] | None:
    """What the first handler gets. None if the call does anything but return that handler's result."""
    try:
        with contextlib.ExitStack() as stack:
            if not has_subclasses:
                stack.enter_context(torch._C.DisableTorchFunctionSubclass())
            if has_mode:
                stack.enter_context(_NotingMode())
            result = callee(*args) if kwargs is None else callee(*args, **kwargs)
    except _Assigned as assigned:
        result = _Noted(assigned.args)
    except Exception:  # The real call will raise it again.
        return None
    if not isinstance(result, _Noted):
        return None
    function, *others = result.arguments
    return _first_equal(function) if callee is getattr else function, *others


def is_only_a_class(cls: type) -> bool:
    """Whether assigning to a plain tensor's `__class__` makes it a proper instance."""
    if not issubclass(cls, torch.Tensor) or cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    try:
        torch.empty(0).__class__ = cls
    except TypeError:
        return False
    return True
