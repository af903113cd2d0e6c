"""Fused optimizers write to weights without moving their versions, so `freezing` has to be told."""

import functools

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchtrace import _C


def _thaw_fused(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for group in optimizer.param_groups:
        for weight in group["params"] if group.get("fused") else ():
            _C.thaw(weight)


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_post_hook(_thaw_fused)
