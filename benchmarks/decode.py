#!/usr/bin/env python3
"""How much of the memory's bandwidth a pretrained language model uses while it decodes, on one thread.

python decode.py [MODEL]
"""

import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import transformers

import torchtrace

STEPS = 24


def seconds(work: Callable[..., Any], *args: Any, **keywords: Any) -> float:
    start = time.perf_counter()
    work(*args, **keywords)
    return time.perf_counter() - start


@torch.no_grad()
def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval()
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    # As large as the weights, so that it is no more in the cache than they are.
    words = torch.ones(weight_bytes // 4)
    token = torch.tensor([[100]])
    for label, forward in (("eager", model), ("native", torchtrace.optimize()(model))):
        cache = model(torch.arange(100, 132)[None]).past_key_values
        steps, reads = [], []
        for _ in range(STEPS):
            steps.append(seconds(forward, token, past_key_values=cache))
            reads.append(min(seconds(words.sum), seconds(words.dot, words)))
        step, read = median(steps), median(reads)
        print(
            f"{label:7} {step * 1e3:5.1f} ms a token, {weight_bytes / step / 1e9:4.1f} GB/s of weights: "
            f"{read / step:.0%} of the {weight_bytes / read / 1e9:.1f} GB/s of a plain read"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
