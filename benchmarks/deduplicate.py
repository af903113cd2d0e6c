"""What `passes.deduplicate` saves and what it costs. Times are CPU seconds, child processes included.

python benchmarks/deduplicate.py [shrinkage] [speed] [scaling] [inductor]
"""

from __future__ import annotations

import argparse
import gc
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import models
import torch
from torch import fx

import torchtrace
from torchtrace import passes


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def count_operations(gm: fx.GraphModule) -> int:
    """Each subgraph counts once. Its calls, and the `getitem`s that unpack them, count too."""
    graphs = [module.graph for module in gm.modules() if isinstance(module, fx.GraphModule)]
    return sum(node.op.startswith("call_") for graph in graphs for node in graph.nodes)


def llama(layers: int) -> models.Workload:
    size = {**models.SMALL, "num_hidden_layers": layers}
    return models.text_model("llama", models.CAUSAL, intermediate_size=384, **size)


def graphs_of(workload: models.Workload) -> list[fx.GraphModule]:
    model, args, kwargs = workload
    torchtrace.reset()
    optimized = torchtrace.optimize("eager")(model)
    with torch.no_grad():
        optimized(*args, **kwargs)
    return [stub.graph for stub in torchtrace.stubs(optimized) if stub.graph is not None]


def time_pass(graphs: list[fx.GraphModule]) -> float:
    gc.collect()
    with torch.no_grad():
        start = cpu_seconds()
        for gm in graphs:
            passes.deduplicate(gm)
        return cpu_seconds() - start


def shrinkage() -> None:
    print("| Model | Operations | Shared | Ratio |\n|---|--:|--:|--:|")
    for name, build in models.MODELS.items():
        graphs = graphs_of(build())
        before = sum(map(count_operations, graphs))
        time_pass(graphs)
        after = sum(map(count_operations, graphs))
        print(f"| {name} | {before} | {after} | {before / after:.1f} |")


def speed() -> None:
    workload = llama(32)
    times = [time_pass(graphs_of(workload)) * 1000 for _ in range(9)]
    print(f"32-layer Llama: {statistics.median(times):.0f} ms, median of 9; at first {times[0]:.0f} ms")


def decoder(x: torch.Tensor, weights: list[torch.Tensor], layers: int) -> torch.Tensor:
    """25 operations a layer, with residual connections."""
    for layer in range(layers):
        q, k, v, gate = weights[layer % 4 :] + weights[: layer % 4]
        h = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        x = x + ((h @ q) @ (h @ k).transpose(0, 1) * 0.25).softmax(-1) @ (h @ v)
        h = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        x = x + (h @ gate).sigmoid() * h.tanh() * 0.5
    return x


def scaling() -> None:
    print("| Nodes | Time | Per node |\n|--:|--:|--:|")
    for layers in (40, 400, 4000):
        graphs = graphs_of((decoder, (torch.randn(4, 8), list(torch.randn(4, 8, 8)), layers), {}))
        nodes = sum(len(gm.graph.nodes) for gm in graphs)
        seconds = time_pass(graphs)
        print(f"| {nodes:,} | {seconds * 1000:,.0f} ms | {seconds / nodes * 1e6:.1f} µs |")


def compile_once(shared: bool) -> None:
    """Prints the time of the first call. What Inductor does once a process or a machine is done before."""
    model, args, kwargs = llama(32)
    with torch.no_grad():
        torchtrace.optimize("inductor")(lambda x: x.sin() + 1)(torch.randn(64))
        start = cpu_seconds()
        optimized = torchtrace.optimize("inductor", passes=[passes.deduplicate] if shared else [])(model)
        result = optimized(*args, **kwargs)
        print(cpu_seconds() - start)
        torch.testing.assert_close(result.logits, model(*args, **kwargs).logits, rtol=1e-4, atol=1e-4)


def compile_in_new_process(shared: bool) -> float:
    folder = str(Path(__file__).parent)
    script = f"import sys; sys.path[0] = {folder!r}; import deduplicate; deduplicate.compile_once({shared})"
    with tempfile.TemporaryDirectory() as cache:
        settings = dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TORCHTRACE_CACHE_DIR"], cache)
        # So that the C++ compiler runs as a child, whose time is counted.
        settings["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings)
    return float(output.split()[-1])


def inductor() -> None:
    plain, shared = compile_in_new_process(shared=False), compile_in_new_process(shared=True)
    print(f"Inductor, 32-layer Llama: {plain:.1f} s without, {shared:.1f} s with; ratio {plain / shared:.1f}")


def main() -> None:
    parts = {part.__name__: part for part in (shrinkage, speed, scaling, inductor)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part {', '.join(sorted(unknown))}")
    for name in chosen:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
