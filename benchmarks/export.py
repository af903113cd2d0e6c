"""Times `torchtrace.dispatch_trace` beside `torch.export.export`, each in a new process.

    python export.py llama bert resnet
    python export.py llama --require 5
    python export.py llama bert --program    `export_program` instead, both with a free batch size

Times are CPU seconds on one thread, with the tracer already imported. `first` is the first trace in the
process, and `again` a second one. Ours includes generating the graph's code, which is otherwise left until
it is needed. torch.export stops before functional ATen; `functional` is with `run_decompositions({})`.
"""

from __future__ import annotations

import argparse
import gc
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from models import WORKLOADS
from torch.utils._pytree import tree_leaves


def timed(fn: Callable[[], Any]) -> tuple[float, Any]:
    start = time.process_time()
    result = fn()
    return time.process_time() - start, result


def measure(tracer: str, name: str, is_program: bool) -> dict[str, float]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, args, kwargs = WORKLOADS[name]()
    if getattr(getattr(model, "config", None), "use_cache", False):
        kwargs = {**kwargs, "use_cache": False}  # neither tracer can return a cache object
    shapes = None
    if is_program:
        import torch.export._trace as _

        kwargs = {
            key: torch.cat([each] * 2) if torch.is_tensor(each) else each for key, each in kwargs.items()
        }
        shapes = {
            key: {0: torch.export.Dim.DYNAMIC} if torch.is_tensor(each) else None
            for key, each in kwargs.items()
        }
    want = tree_leaves(model(*args, **kwargs))

    if tracer == "torchtrace" and is_program:
        from torchtrace import export_program

        def trace() -> Any:
            return export_program(model, args, kwargs, dynamic_shapes=shapes)
    elif tracer == "torchtrace":
        import torchtrace

        def trace() -> Any:
            gm = torchtrace.dispatch_trace(model, args, kwargs)
            assert gm.code
            return gm
    else:
        import torch.export._trace as _  # noqa: F401

        def trace() -> Any:
            return torch.export.export(model, args, kwargs, dynamic_shapes=shapes)

    gc.collect()
    gc.freeze()  # a full collection of the imported modules would swamp a short trace
    first, traced = timed(trace)
    figures = {"first": first, "again": timed(trace)[0]}
    if is_program:
        got = traced.module()(*args, **kwargs)
    elif tracer == "torchtrace":
        got = traced(*tree_leaves((args, kwargs)))
    else:
        figures["functional"] = first + timed(lambda: traced.run_decompositions({}))[0]
        got = traced.module()(*args, **kwargs)
    torch.testing.assert_close(tree_leaves(got), want)
    return figures


def in_new_process(tracer: str, name: str, is_program: bool) -> dict[str, float]:
    output = subprocess.check_output(
        [sys.executable, __file__, name, "--only", tracer, *["--program"] * is_program], text=True
    )
    return json.loads(output.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--only", choices=["torchtrace", "torch"], help="measure in this process; print JSON")
    parser.add_argument("--program", action="store_true")
    parser.add_argument("--require", type=float, default=0, help="the least acceptable ratio")
    options = parser.parse_args()
    ratios = []
    for name in options.workloads:
        if options.only:
            print(json.dumps(measure(options.only, name, options.program)))
            continue
        ours, peer = (in_new_process(each, name, options.program) for each in ("torchtrace", "torch"))
        cells = []
        for key, theirs in peer.items():
            own = ours.get(key, ours["first"])
            ratios.append(theirs / own)
            cells.append(f"{key} {own:.3f} s against {theirs:.2f} s ({ratios[-1]:.1f}x)")
        print(f"{name:10}" + "  ".join(cells), flush=True)
    return int(any(ratio < options.require for ratio in ratios))


if __name__ == "__main__":
    sys.exit(main())
