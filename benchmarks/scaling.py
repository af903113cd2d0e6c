#!/usr/bin/env python3
"""How the cost of capture grows, what a break costs, and what other Python code pays.

python scaling.py [growth] [breaks] [bystanders]
"""

from __future__ import annotations

import ctypes
import gc
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import models
import torch
from measure import capture, medians

import torchtrace


class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]


def allocated_megabytes() -> float:
    """What malloc has handed out, from its heap and in mappings of their own."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    info = mallinfo2()
    return (info.field7 + info.field4) / 1e6


def measure_llama(layers: int, width: int) -> dict[str, float]:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    model, args, kwargs = models.text_model("llama", models.CAUSAL, num_attention_heads=4, tokens=4, **sizes)
    torchtrace.reset()
    gc.collect()
    gc.freeze()
    overhead = capture("torchtrace", model, args, kwargs)["overhead"]
    torchtrace.reset()
    gc.collect()

    # Timed up to the backend, since running a wide model takes far longer than tracing it.
    reached = []

    def backend(gm: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        reached.append((time.perf_counter(), allocated_megabytes()))
        return gm.forward

    memory, start = allocated_megabytes(), time.perf_counter()
    torchtrace.optimize(backend)(model)(**kwargs)
    return {
        "tracing ms": (reached[0][0] - start) * 1e3,
        "overhead us": overhead * 1e6,
        "MB": reached[0][1] - memory,
    }


def growth() -> None:
    measure_llama(1, 64)  # what is set up once in a process
    base = measure_llama(8, 64)
    for label, layers, width in (("8 layers", 8, 64), ("80 layers", 80, 64), ("16x as wide", 8, 1024)):
        figures = base if (layers, width) == (8, 64) else measure_llama(layers, width)
        print(
            f"{label:14}"
            + "  ".join(f"{key} {value:.1f} ({value / base[key]:.1f}x)" for key, value in figures.items())
        )


def breaks() -> None:
    def straight(x: torch.Tensor) -> torch.Tensor:
        return (x + 1) * 2

    def broken(x: torch.Tensor) -> torch.Tensor:
        x = x + 1
        torchtrace.graph_break()
        return x * 2

    def loop(x: torch.Tensor) -> torch.Tensor:
        for _ in range(10_000):
            x = x + 1
            if x[0] > 50:
                x = x - 37
        return x

    x, optimize = torch.zeros(2), torchtrace.optimize()
    calls = [lambda fn=fn: fn(x) for fn in (optimize(straight), optimize(broken), loop, optimize(loop))]
    without, with_one, eager, ours = medians(*calls, rounds=7)
    print(f"one break     {(with_one - without) * 1e6:.2f} us a call")
    print(f"10,000 breaks {ours * 1e3:.1f} ms, eager {eager * 1e3:.1f} ms ({ours / eager:.2f}x)")


def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def bystanders() -> None:
    def best() -> float:
        times = []
        for _ in range(40):
            start = time.thread_time()
            fibonacci(25)
            times.append(time.thread_time() - start)
        return min(times)

    def beside(fn: Callable[..., Any]) -> float:
        done = threading.Event()

        def keep_calling() -> None:
            while not done.is_set():
                fn(x)

        thread = threading.Thread(target=keep_calling)
        thread.start()
        seconds = best()
        done.set()
        thread.join()
        return seconds

    x, plain = torch.zeros(2), lambda x: x + 1
    before = best()
    optimized = torchtrace.optimize()(plain)
    optimized(x)
    print(f"after a call  {best() / before:.3f}x the time before it")
    print(f"other thread  {beside(optimized) / beside(plain):.3f}x the time beside eager calls")


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (bystanders, breaks, growth)}
    with torch.no_grad():
        for name in sys.argv[1:] or parts:
            parts[name]()
