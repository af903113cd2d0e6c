"""What only Python can ask of PyTorch's CUDA allocator."""

import torch


def size_of_pool(pool: tuple[int, int], sample: int) -> int | None:
    """In bytes. None if the address `sample` is not in it, as when the allocator's cache is off."""
    spans = [(segment["address"], segment["total_size"]) for segment in torch.cuda.memory_snapshot(pool)]
    return (
        sum(size for _, size in spans) if any(0 <= sample - start < size for start, size in spans) else None
    )
