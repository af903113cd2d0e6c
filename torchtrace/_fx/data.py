"""The targets of the nodes that reach a tensor's data. Each refuses a tracer that would get it wrong."""

from typing import Any

import torch


def read(tensor: torch.Tensor, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a method that gives Python numbers, such as `item`."""
    if torch._C._is_tracing():
        raise RuntimeError(f"torch.jit.trace would take the result of {method}() for a constant")
    return getattr(tensor, method)(*args, **kwargs)


def replace(tensor: torch.Tensor, data: torch.Tensor, /) -> None:
    """`tensor.data = data`"""
    if torch._C._is_tracing() or torch._C._len_torch_dispatch_stack() or not isinstance(data, torch.Tensor):
        raise RuntimeError("a backend that traces the graph would lose an assignment to .data")
    tensor.data = data
