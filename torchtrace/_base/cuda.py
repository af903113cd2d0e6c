"""What only Python can ask of PyTorch's CUDA allocator and kernels."""

import sys

import torch


def has_pytorchs_own_override(operator: str) -> bool:
    """Whether its CUDA kernel is one that PyTorch has written in Python, with no other put on top."""
    overrides = getattr(sys.modules.get("torch._native.registry"), "_aten_override_libs", {})
    replaced = torch._C._dispatch_dump(operator).count("\nCUDA (inactive)")
    return (operator.removeprefix("aten::"), "CUDA") in overrides and replaced == 1


def size_of_pool(pool: tuple[int, int], sample: int) -> int | None:
    """In bytes. None if the address `sample` is not in it, as when the allocator's cache is off."""
    spans = [(segment["address"], segment["total_size"]) for segment in torch.cuda.memory_snapshot(pool)]
    return (
        sum(size for _, size in spans) if any(0 <= sample - start < size for start, size in spans) else None
    )
