"""The native backend beside eager, on what compare.py's small workloads leave out.

python native.py models [--threads 2]    time and memory of full-size models and of a training step
python native.py bandwidth               memory-bound kernels beside a plain copy of the same bytes
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from measure import check, medians, tensors
from models import CAUSAL, SMALL, gated_norm, masked_softmax, text_model

import torchtrace

Wrap = Callable[[Any], Any]


def distilgpt2(wrap: Wrap) -> Callable[[], Any]:
    from transformers import AutoModelForCausalLM

    model = wrap(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval())
    ids = torch.randint(50_000, (1, 256))
    return torch.no_grad()(lambda: model(input_ids=ids).logits)


def resnet50(wrap: Wrap) -> Callable[[], Any]:
    from transformers import AutoModelForImageClassification

    model = wrap(AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval())
    images = torch.randn(4, 3, 224, 224)
    return torch.no_grad()(lambda: model(pixel_values=images).logits)


def training_step(wrap: Wrap) -> Callable[[], Any]:
    llama: Any = text_model("llama", CAUSAL, intermediate_size=384, **SMALL)[0]
    optimizer = torch.optim.AdamW(llama.train().parameters(), lr=1e-4)
    model, ids = wrap(llama), torch.randint(1000, (4, 64))

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


MODELS = {"distilgpt2": distilgpt2, "resnet50": resnet50, "training_step": training_step}
WRAPS: dict[str, Wrap] = {
    "eager": lambda model: model,
    "native": torchtrace.optimize("native", nopython=True),
}


def build(name: str, how: str) -> Callable[[], Any]:
    torch.manual_seed(0)
    return MODELS[name](WRAPS[how])


def kilobytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def print_memory(name: str, how: str) -> None:
    """What the process holds between calls, and how far a call rises above that."""
    call = build(name, how)
    for _ in range(2):
        call()
    resting = kilobytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    call()
    print(json.dumps([resting / 1024, (kilobytes("VmHWM") - resting) / 1024]))


def memory_of(name: str, how: str, threads: int) -> list[float]:
    # With a fixed threshold glibc gives freed tensors back at once, so resident memory is live memory.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, __file__, "models", "--threads", str(threads), "--memory", name, how]
    return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def models(threads: int) -> None:
    print(f"{'':14} {'eager ms':>9} {'speed-up':>9} {'MB at rest':>16} {'MB more in a call':>18}")
    for name in MODELS:
        eager, native = build(name, "eager"), build(name, "native")
        check(native(), eager())
        slow, fast = medians(eager, native)
        (rest, call), (our_rest, our_call) = (memory_of(name, how, threads) for how in WRAPS)
        memory = f"{rest:7.0f} -> {our_rest:5.0f} {call:9.1f} -> {our_call:5.1f}"
        print(f"{name:14} {slow * 1e3:9.1f} {slow / fast:8.2f}x {memory}", flush=True)


def kernels(rows: int) -> dict[str, tuple[Callable[..., torch.Tensor], tuple[torch.Tensor, ...]]]:
    x, y, row = torch.randn(rows, 1024), torch.randn(rows, 1024), torch.randn(1024)
    return {
        "scale, shift, relu": (lambda x, row: (x * row + 1).relu(), (x, row)),
        "squared distance": (lambda x, y: (x - y).square().sum(-1), (x, y)),
        "bias, gelu": (lambda x, row: F.gelu(x + row), (x, row)),
        "gated_norm": (gated_norm, (x, y, row)),
        "masked_softmax": (masked_softmax, (x, row > 0)),
    }


def bandwidth() -> None:
    print("Times in units of a copy that reads and writes as many bytes in all. Lower is better.")
    print(f"{'':20} {'MB':>5} {'eager':>6} {'native':>7}")
    for rows in (1024, 7168):  # within a last-level cache, and beyond
        for name, (function, inputs) in kernels(rows).items():
            optimized = torchtrace.optimize("native", dynamic=False)(function)
            result = optimized(*inputs)
            check(result, function(*inputs))
            moved = sum(tensor.nbytes for tensor in tensors((inputs, result)))
            source, target = torch.zeros(2, moved // 2, dtype=torch.uint8)
            calls = (partial(target.copy_, source), partial(function, *inputs), partial(optimized, *inputs))
            copy, eager, native = medians(*calls)
            print(f"{name:20} {moved / 2**20:5.0f} {eager / copy:6.1f} {native / copy:7.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["models", "bandwidth"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--memory", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if options.memory:
        print_memory(*options.memory)
    elif options.what == "models":
        models(options.threads)
    else:
        bandwidth()


if __name__ == "__main__":
    main()
