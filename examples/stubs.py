"""Capture a function that branches on a tensor, and see which stub is which graph."""

import torch

import torchtrace

torchtrace.set_logs("stubs")


@torchtrace.optimize("native")
def scale(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    y = x.cos()
    if gain.mean() < 0:
        gain = -gain
    return y * gain


x = torch.linspace(0, 1, 4)
for sign in (1, -1):
    print(scale(x, torch.full((4,), 2.0 * sign)))

for stub in torchtrace.stubs(scale):
    print(f"\n{stub.name}: line {stub.lineno}, {stub.calls} calls")
    print(stub.graph.code.strip() if stub.graph else f"continues after a {stub.reason}")
