#!/usr/bin/env python3
"""Counts what the host does for each of race.py's jobs on a GPU, at full size, without needing one.

    SIMULATED_GPU_IDLE=1 bash tools/run_on_simulated_gpu.sh benchmarks/launches.py ALL

launches    of kernels, copies and CUDA graphs in a warm step: eager's, then ours
memory      the peak allocated, over eager's
wait        how many seconds longer than eager's the first lap takes, with no kernel to compile
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jobs
import torch
from race import WARM_LAPS

import torchtrace


class Figures(NamedTuple):
    launches: float
    peak_bytes: int
    first_lap_seconds: float


def measure(job: Callable[..., jobs.Step], wrap: jobs.Wrap) -> Figures:
    launches_so_far = ctypes.CFUNCTYPE(ctypes.c_int64)(("simulated_gpu_launches", ctypes.CDLL(None)))
    torchtrace.reset()
    gc.collect()
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step, seconds, launches = job(wrap, "cuda"), [], []
    for lap in range(WARM_LAPS + 1):
        began, earlier = time.perf_counter(), launches_so_far()
        for i in range(jobs.LAP):
            step(lap * jobs.LAP + i)
        seconds.append(time.perf_counter() - began)
        launches.append((launches_so_far() - earlier) / jobs.LAP)
    return Figures(launches[-1], torch.cuda.max_memory_allocated() - held, seconds[0])


def unchanged(function: Any) -> Any:
    return function


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", help="jobs, or groups of them")
    named = [getattr(jobs, name) for name in parser.parse_args().names]
    for job in [job for item in named for job in (item if isinstance(item, list) else [item])]:
        measure(job, unchanged)  # which pays for the imports
        eager, ours = measure(job, unchanged), measure(job, torchtrace.optimize())
        print(
            f"{job.__name__:18}launches {eager.launches:6.0f} {ours.launches:6.0f}"
            f"  memory {ours.peak_bytes / eager.peak_bytes:.2f}"
            f"  wait {ours.first_lap_seconds - eager.first_lap_seconds:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
