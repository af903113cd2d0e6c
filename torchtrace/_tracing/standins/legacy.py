"""PyTorch's older ways of making tensors and asking for their types, and tensors from NumPy's arrays."""

from collections.abc import Callable
from typing import Any

import torch

from torchtrace._tracing.standins import TYPED_CONSTRUCTORS
from torchtrace._tracing.standins.intrinsics import evaluate, stands_in_for, unsupported


def _require_no_handler(*tensors: Any) -> None:
    if torch._C._is_torch_function_mode_enabled() or torch.overrides.has_torch_function(tensors):
        unsupported("an older constructor of tensors under __torch_function__")


@stands_in_for(torch.autograd.Variable)
def variable(data: Any, requires_grad: bool = False) -> torch.Tensor:
    _require_no_handler(data)
    if not isinstance(data, torch.Tensor) or type(requires_grad) is not bool:
        unsupported("these arguments of Variable()")
    return data.detach().requires_grad_() if requires_grad else data.detach()


def _construct(dtype: torch.dtype, device: str, args: tuple[Any, ...]) -> torch.Tensor:
    _require_no_handler()
    if len(args) == 1 and type(args[0]) is torch.Size:
        return torch.empty(tuple(args[0]), dtype=dtype, device=device)
    if all(type(size) is int for size in args):
        return torch.empty(args or (0,), dtype=dtype, device=device)
    if len(args) == 1 and type(args[0]) in (list, tuple, range):
        return torch.tensor(args[0], dtype=dtype, device=device)
    if len(args) == 1 and type(args[0]).__name__ == "ndarray" and args[0].ndim:
        return torch.as_tensor(args[0], dtype=dtype, device=device)
    unsupported("these arguments of a tensor type")


def _traits(kind: Any) -> tuple[torch.dtype, str, torch.layout]:
    return kind.dtype, "cuda" if kind.is_cuda else "cpu", kind.layout


def _constructor(kind: type) -> Callable[..., torch.Tensor]:
    dtype, device, _ = _traits(kind)
    return lambda *args: _construct(dtype, device, args)


for _kind in TYPED_CONSTRUCTORS:
    stands_in_for(_kind)(_constructor(_kind))


@stands_in_for(torch.Tensor)
def untyped(*args: Any) -> torch.Tensor:
    return _construct(torch.get_default_dtype(), torch._C._get_default_device(), args)


@stands_in_for(vars(type(torch.FloatTensor))["__instancecheck__"])
def has_type(kind: type, value: Any, /) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    _require_no_handler(value)
    matches: bool = (value.dtype, value.device.type, value.layout) == evaluate(_traits, kind)
    return matches


def from_array(
    copies: bool, array: Any, /, dtype: Any = None, device: Any = None, *, requires_grad: bool = False
) -> torch.Tensor:
    """`torch.tensor` or `torch.as_tensor` of one of NumPy's arrays."""
    source = torch.from_numpy(array)
    tensor = source.to(device or torch._C._get_default_device(), dtype or source.dtype, copy=copies)
    return tensor.requires_grad_() if requires_grad else tensor


def index_from_arrays(*parts: Any) -> tuple[Any, ...]:
    index = [torch.from_numpy(part) if type(part).__name__ == "ndarray" else part for part in parts]
    for tensor, part in zip(index, parts, strict=True):
        if tensor is not part and (tensor.dtype not in (torch.int64, torch.bool) or not tensor.dim()):
            unsupported("an array that is not of int64 or bool, or has no dimensions, as an index")
    return tuple(index)
