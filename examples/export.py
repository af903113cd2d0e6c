"""Export a function with nested arguments as one graph: torch-level, then functional ATen."""

import torch
from torch.utils import _pytree as pytree

import torchtrace


def step(state: dict[str, torch.Tensor], rate: float) -> dict[str, torch.Tensor]:
    state["position"][0].add_(state["velocity"], alpha=rate)
    return {"distance": state["position"].norm()}


state = {"position": torch.zeros(2, 3), "velocity": torch.ones(3)}

gm, guards = torchtrace.export(step, state, 0.5)
print(gm.code.strip())
print(gm(state, rate=0.5))

aten = torchtrace.dispatch_trace(step, (state, 0.5))
print(aten.code.strip())
print(pytree.tree_unflatten(aten(*pytree.tree_leaves((state, 0.5))), aten.out_spec))
