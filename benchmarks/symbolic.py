#!/usr/bin/env python3
"""What tracing and planning cost with symbolic sizes, beside the same with constant ones.

python symbolic.py                every model of models.py
python symbolic.py bert --most 2  fails if a symbolic graph costs more than twice a static one
"""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

import models
import torch

import torchtrace

ROUNDS = 7


def capture_seconds(model: Any, inputs: dict[str, torch.Tensor], is_symbolic: bool) -> float:
    """From empty caches. The batch is symbolic, and so is the length of a text."""
    inputs = {name: torch.cat([tensor] * 3) for name, tensor in inputs.items()}
    for tensor in inputs.values():
        for dim in range(is_symbolic * (2 if tensor.dim() == 2 else 1)):
            torchtrace.mark_dynamic(tensor, dim)
    torchtrace.reset()
    optimized = torchtrace.optimize(nopython=True)(model)
    with torch.no_grad():
        optimized(**inputs)
        if is_symbolic:  # the same graph must serve other sizes
            optimized(**{name: t[1:, 1:].clone() if t.dim() == 2 else t[1:] for name, t in inputs.items()})
    (stub,) = json.loads(torchtrace.report().to_json())["stubs"]
    return stub["trace_seconds"] + stub["backend_seconds"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(models.MODELS))
    parser.add_argument("--most", type=float, default=float("inf"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    worst = 0.0
    for name in options.names:
        model, _, inputs = models.MODELS[name]()
        rounds = [[capture_seconds(model, inputs, kind) for kind in (False, True)] for _ in range(ROUNDS)]
        static, symbolic = map(min, zip(*rounds, strict=True))
        times = f"static {static * 1e3:.1f} ms  symbolic {symbolic * 1e3:.1f} ms"
        print(f"{name:10} {times}  ratio {symbolic / static:.2f}")
        worst = max(worst, symbolic / static)
    return int(worst > options.most)


if __name__ == "__main__":
    sys.exit(main())
