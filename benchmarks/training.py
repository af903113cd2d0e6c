"""Time and peak memory of training steps beside eager's.

    python training.py [--threads 2] [NAME ...]

Memory is the most that tensors hold at once, from building the model to the end of its fourth step.
It fails if a peak is above eager's by more than the few numbers that a plan keeps as tensors.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jobs
import torch
from jobs import Step, Wrap
from measure import medians, peak_megabytes

import torchtrace

LLAMA = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "num_attention_heads": 4}
ENCODER = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
RESNET = {"depths": [1, 1, 1], "hidden_sizes": [32, 64, 128], "embedding_size": 32, "layer_type": "basic"}
PLAN_MEGABYTES = 1 / 1024
Task = tuple[Any, dict[str, torch.Tensor]]


def llama() -> Task:
    settings = {"vocab_size": 4000, "use_cache": False, **LLAMA}
    ids = torch.randint(4000, (2, 128))
    model = jobs.build("llama", "AutoModelForCausalLM", "cpu", torch.float32, **settings)
    return model, {"input_ids": ids, "labels": ids}


def checkpointed_llama() -> Task:
    model, batch = llama()
    model.activation_checkpointing_enable()
    return model, batch


def bert_with_dropout() -> Task:
    ids = torch.randint(4000, (8, 96))
    model = jobs.build("bert", "AutoModelForMaskedLM", "cpu", torch.float32, vocab_size=4000, **ENCODER)
    return model, {"input_ids": ids, "labels": ids}


def image_task(kind: str, **settings: Any) -> Task:
    model = jobs.build(kind, "AutoModelForImageClassification", "cpu", torch.float32, **settings)
    return model, {"pixel_values": torch.randn(8, 3, 64, 64), "labels": torch.randint(2, (8,))}


def training(task: Callable[[], Task], is_whole: bool, wrap: Wrap, _device: str) -> Step:
    model, batch = task()
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4)
    forward = model if is_whole else wrap(model)

    def step() -> torch.Tensor:
        loss = forward(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    run = wrap(step) if is_whole else step
    return lambda _: run()


TASKS: dict[str, Callable[[], Task]] = {
    "llama": llama,
    "checkpointed_llama": checkpointed_llama,
    "bert_with_dropout": bert_with_dropout,
    "vit": partial(image_task, "vit", image_size=64, patch_size=8, **ENCODER),
    "resnet": partial(image_task, "resnet", **RESNET),
}
JOBS: dict[str, Callable[[Wrap, str], Step]] = {job.__name__: job for job in jobs.TRAIN} | {
    f"{name}:{part}": partial(training, task, part == "step")
    for name, task in TASKS.items()
    for part in ("step", "forward")
}


def warmed(name: str, wrap: Wrap) -> Step:
    torch.manual_seed(0)
    step = JOBS[name](wrap, "cpu")
    for i in range(4):
        step(i)
    return step


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(JOBS))
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    wraps: list[Wrap] = [lambda fn: fn, torchtrace.optimize()]
    worst = 0.0
    print(f"{'':28} {'eager ms':>9} {'speed-up':>9} {'eager MB':>9} {'ours/eager':>10}")
    for name in options.names or JOBS:
        eager_peak, our_peak = (peak_megabytes(partial(warmed, name, wrap)) for wrap in wraps)
        torchtrace.reset()
        eager, ours = (warmed(name, wrap) for wrap in wraps)
        torch.testing.assert_close(*(seeded_loss(step) for step in (ours, eager)), rtol=2e-3, atol=1e-4)
        slow, fast = medians(partial(eager, 5), partial(ours, 5), rounds=7)
        torchtrace.reset()
        worst = max(worst, our_peak - eager_peak)
        memory = f"{eager_peak:9.1f} {our_peak / eager_peak:10.4f}"
        print(f"{name:28} {slow * 1e3:9.1f} {slow / fast:8.2f}x {memory}", flush=True)
    return int(worst > PLAN_MEGABYTES)


def seeded_loss(step: Step) -> torch.Tensor:
    torch.manual_seed(1)
    return step(4)


if __name__ == "__main__":
    sys.exit(main())
