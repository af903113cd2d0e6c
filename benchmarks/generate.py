#!/usr/bin/env python3
"""Greedy generation with `forward` on the native backend, beside eager in the same run.

python generate.py            a small Llama, and pretrained distilgpt2, which it downloads
"""

from __future__ import annotations

import statistics
from typing import Any

import models
import torch
import transformers
from measure import seconds

import torchtrace

PROMPT_LENGTHS = (5, 12, 8, 20)
NEW_TOKENS = 16
ROUNDS = 5


def compare(name: str, model: Any) -> None:
    prompts = [torch.randint(3, 1000, (1, length)) for length in PROMPT_LENGTHS]
    forwards = {"eager": model.forward, "native": torchtrace.optimize("native")(model.forward)}

    def generate(kind: str) -> list[torch.Tensor]:
        model.forward = forwards[kind]
        settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
        return [model.generate(ids, attention_mask=torch.ones_like(ids), **settings) for ids in prompts]

    torch.testing.assert_close(generate("native"), generate("eager"))
    rounds = [[seconds(lambda kind=kind: generate(kind)) for kind in forwards] for _ in range(ROUNDS)]
    eager, native = (
        len(prompts) * NEW_TOKENS / statistics.median(each) for each in zip(*rounds, strict=True)
    )
    print(f"{name}: {len(torchtrace.stubs(forwards['native']))} graphs")
    print(f"  tokens/s: eager {eager:.0f}, native {native:.0f}  {native / eager:.2f}x")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    compare("llama", models.MODELS["llama"]()[0])
    compare("distilgpt2", transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval())
