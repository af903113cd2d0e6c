"""The native backend beside eager, on what compare.py's small workloads leave out.

python native.py models [--threads 2]    time and memory of full-size models
python native.py bandwidth               memory-bound kernels beside a plain copy of the same bytes
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from measure import check, medians, peak_megabytes, tensors
from models import gated_norm, masked_softmax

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


MODELS = {"distilgpt2": distilgpt2, "resnet50": resnet50}
WRAPS: dict[str, Wrap] = {
    "eager": lambda model: model,
    "native": torchtrace.optimize("native", nopython=True),
}


def build(name: str, how: str) -> Callable[[], Any]:
    torch.manual_seed(0)
    return MODELS[name](WRAPS[how])


def models() -> None:
    print(f"{'':14} {'eager ms':>9} {'speed-up':>9} {'eager MB':>9} {'native MB':>9}")
    for name in MODELS:
        eager, native = build(name, "eager"), build(name, "native")
        check(native(), eager())
        slow, fast = medians(eager, native, rounds=9)
        memory = f"{peak_megabytes(eager):9.1f} {peak_megabytes(native):9.1f}"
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
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if options.what == "models":
        models()
    else:
        bandwidth()


if __name__ == "__main__":
    main()
