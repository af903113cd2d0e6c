"""Where the cost of capture goes, beside the least that any tracer with an FX backend must do.

python floor.py [MODEL ...]

The first call's floor is building the same graph through torch.fx and generating its code. The overhead's is
PyTorch's own C++ check of each input tensor's metadata.
"""

from __future__ import annotations

import gc
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import models
import torch
from measure import medians, seconds
from torch import fx

import torchtrace

COLUMNS = ["trace, FX ms", "FX code ms", "floor ms", "overhead us", "tensors", "floor us"]


def rebuild(graph: fx.Graph) -> fx.GraphModule:
    copy, nodes = fx.Graph(), {}
    for node in graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), nodes.__getitem__)
        nodes[node] = copy.create_node(node.op, node.target, args, kwargs)
    return fx.GraphModule({}, copy)


def measure(name: str) -> list[float]:
    model, args, kwargs = models.MODELS[name]()
    model(*args, **kwargs)
    gc.collect()
    gc.freeze()
    seen: dict[str, Any] = {}

    def backend(gm: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        seen.update(traced=time.perf_counter(), graph=gm.graph, inputs=inputs)
        seen["code"] = seconds(lambda: gm.code)
        outputs = gm.forward(*inputs)
        return lambda *inputs: outputs

    start = time.perf_counter()
    optimized = torchtrace.optimize(backend, nopython=True)(model)
    optimized(*args, **kwargs)
    building = seconds(lambda: rebuild(seen["graph"]))

    tensors = list({value for value in seen["inputs"] if isinstance(value, torch.Tensor)})  # tied ones once
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
        dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
    )
    assert guards.check(*tensors)
    overhead, checking = medians(lambda: optimized(*args, **kwargs), lambda: guards.check(*tensors))
    first_call = [seen["traced"] - start, seen["code"], building]
    return [*(span * 1e3 for span in first_call), overhead * 1e6, len(tensors), checking * 1e6]


def main() -> None:
    names = sys.argv[1:]
    if len(names) == 1:
        torch.set_num_threads(1)
        with torch.no_grad():
            print(f"{names[0]:10}", *(f"{figure:12.1f}" for figure in measure(names[0])))
        return
    print(" " * 10, *(f"{column:>12}" for column in COLUMNS), flush=True)
    for name in names or models.MODELS:  # each first call needs a new process
        subprocess.run([sys.executable, __file__, name], check=True)


if __name__ == "__main__":
    main()
