"""The parts of a training step that PyTorch keeps from tracers, or has written in C."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from torchtrace._tracing.standins import CAPTURE_CHECKS
from torchtrace._tracing.standins.intrinsics import (
    captures_steps,
    keep_out,
    stands_in_for,
    unsupported,
    vary,
)


def _twin(function: Any) -> Callable[..., Any]:
    """Has no stand-in, so it is inlined."""
    return types.FunctionType(function.__code__, function.__globals__, function.__name__)


_zero_optimizer = vars(Optimizer)["zero_grad"].__wrapped__
_zero_module = _twin(torch.nn.Module.zero_grad)


def _require_capture(optimizer: Optimizer) -> None:
    firsts = [group["params"][0] for group in optimizer.param_groups if group["params"]]
    if not captures_steps(*firsts):
        keep_out()


def before_step(optimizer: Optimizer) -> None:
    """In place of the break that PyTorch asks for. Schedulers change these settings sooner or later."""
    _require_capture(optimizer)
    for group in optimizer.param_groups:
        vary(group.get("lr"))
        vary(group.get("momentum"))
        for beta in group.get("betas", ()):
            vary(beta)


# These two don't look at the old gradients, so one graph serves whether there are any or not.
@stands_in_for(Optimizer.zero_grad)
def zero_optimizer(self: Optimizer, set_to_none: bool = True) -> None:
    _require_capture(self)
    if not set_to_none or not hasattr(self, "_zero_grad_profile_name"):
        _zero_optimizer(self, set_to_none)
        return
    for group in self.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


@stands_in_for(torch.nn.Module.zero_grad)
def zero_module(self: torch.nn.Module, set_to_none: bool = True) -> None:
    if not set_to_none or getattr(self, "_is_replica", False):
        _zero_module(self, set_to_none)
        return
    for parameter in self.parameters():
        parameter.grad = None


@stands_in_for(*CAPTURE_CHECKS)
def check_stream(self: Optimizer) -> None:
    if any(group.get("capturable") for group in self.param_groups):
        unsupported("an optimizer with capturable=True")


def _is_step_count(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64) and tensor.dim() == 0


@stands_in_for(torch._C._group_tensors_by_device_and_dtype)
def group_tensors(lists: Sequence[Sequence[Any]], with_indices: bool = False, /) -> dict[Any, Any]:
    if not lists or not lists[0] or any(len(each) not in (0, len(lists[0])) for each in lists):
        unsupported("lists of tensors that differ in length")
    groups: dict[Any, Any] = {}
    for index, first in enumerate(lists[0]):
        if first is None:
            unsupported("grouping None among tensors")
        key = first.device, first.dtype
        if key not in groups:
            groups[key] = [[] for _ in lists], []
        grouped, indices = groups[key]
        for given, group in zip(lists, grouped, strict=True):
            if not given:
                continue
            tensor = given[index]
            if tensor is not None and (tensor.device, tensor.dtype) != key and not _is_step_count(tensor):
                unsupported("grouping tensors that differ in device or dtype")
            group.append(tensor)
        if with_indices:
            indices.append(index)
    return groups
