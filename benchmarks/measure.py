"""Measures one workload under one tracer in this process and prints a line of JSON.

    python measure.py capture torchtrace bert     first call and per-call overhead
    python measure.py run torchtrace:native bert  steady-state time beside eager's
    python measure.py run dynamo:inductor bert

capture: `first_call` is the first call with a pass-through backend, less one eager call, with the
tracer already imported (`import` is reported apart) and nothing cached on disk. `overhead` is a
call whose graphs return stored outputs: guards, stubs and argument passing alone.
run: `speedup` is eager's time over the optimized time, the two timed in turn, under no_grad.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def seconds(fn: Callable[[], Any], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        fn()
    return (time.perf_counter() - start) / calls


def medians(*fns: Callable[[], Any], rounds: int = 15) -> list[float]:
    calls = [max(1, int(0.02 / min(seconds(fn) for _ in range(3)))) for fn in fns]
    rows = [[seconds(fn, n) for fn, n in zip(fns, calls, strict=True)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def peak_megabytes(call: Callable[[], Any]) -> float:
    """Of the tensors that one call allocates. It leaves out the native backend's arena, of at most 1 MB."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        call()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]")) / 2**20


def wrap(tracer: str, backend: Any, fn: Callable[..., Any]) -> Callable[..., Any]:
    if tracer == "dynamo":
        return torch.compile(fn, backend=backend)
    return importlib.import_module("torchtrace").optimize(backend)(fn)


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def check(got: Any, want: Any) -> None:
    assert tensors(want), "the workload returned no tensor"
    for ours, eagers in zip(tensors(got), tensors(want), strict=True):
        torch.testing.assert_close(ours, eagers, rtol=1e-3, atol=1e-4 * eagers.abs().max().item())


def capture(tracer: str, fn: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    ops: list[int] = []
    replaying = False

    def backend(gm: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        ops.append(sum(node.op.startswith("call") for node in gm.graph.nodes))
        stored = None

        def run(*inputs: Any) -> Any:
            nonlocal stored
            if not replaying:
                stored = gm.forward(*inputs)
            return stored

        return run

    want = fn(*args, **kwargs)
    eager = statistics.median(seconds(lambda: fn(*args, **kwargs)) for _ in range(3))
    start = time.perf_counter()
    optimized = wrap(tracer, backend, fn)
    got = optimized(*args, **kwargs)
    first_call = time.perf_counter() - start - eager
    check(got, want)
    check(optimized(*args, **kwargs), want)
    replaying = True
    (overhead,) = medians(lambda: optimized(*args, **kwargs))
    return {"graphs": len(ops), "ops": sum(ops), "first_call": first_call, "overhead": overhead}


def run(tracer: str, backend: str, fn: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    want = fn(*args, **kwargs)
    start = time.perf_counter()
    optimized = wrap(tracer, backend, fn)
    optimized(*args, **kwargs)
    first_call = time.perf_counter() - start
    eager, steady = medians(lambda: fn(*args, **kwargs), lambda: optimized(*args, **kwargs))
    kept = optimized(*args, **kwargs)
    for tensor in tensors((args, kwargs)):  # new data gives new results and leaves earlier ones alone
        tensor.copy_(tensor.roll(1, 0 if len(tensor) > 1 else -1))
    check(optimized(*args, **kwargs), fn(*args, **kwargs))
    check(kept, want)
    return {"first_call": first_call, "eager": eager, "steady": steady, "speedup": eager / steady}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["capture", "run"])
    parser.add_argument("tracer", help="torchtrace or dynamo; for run, with :BACKEND")
    parser.add_argument("workload")
    parser.add_argument("--workloads", type=Path, default=Path(__file__).with_name("models.py"))
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    sys.path.insert(0, str(options.workloads.parent))
    tracer, _, backend = options.tracer.partition(":")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHTRACE_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        importing = seconds(
            lambda: importlib.import_module("torch._dynamo" if tracer == "dynamo" else tracer)
        )
        workload = importlib.import_module(options.workloads.stem).WORKLOADS[options.workload]()
        gc.collect()
        gc.freeze()  # a full collection of the imported modules would swamp a short first call
        with torch.no_grad():
            figures = (
                capture(tracer, *workload) if options.what == "capture" else run(tracer, backend, *workload)
            )
    print(
        json.dumps({"workload": options.workload, "tracer": options.tracer, "import": importing, **figures})
    )


if __name__ == "__main__":
    main()
