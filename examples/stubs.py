"""Capture a function that branches on a tensor, and follow it to its stubs, graphs and kernels."""

import inspect

import torch

import torchtrace

torchtrace.set_logs("stubs")


@torchtrace.optimize("native")
def scale(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    y = x.cos()
    if gain.mean() < 0:
        gain = -gain
    return y * gain


print(inspect.getsource(scale))
x = torch.linspace(0, 1, 4)
for sign in (1, -1):
    print(scale(x, torch.full((4,), 2.0 * sign)))

for stub in torchtrace.stubs(scale):
    print(f"\n== {stub.name}: line {stub.lineno}, {stub.calls} calls")
    if stub.graph is None:
        print(f"continues after a {stub.reason}")
        continue
    for title, text in (("what calls it", stub.source), ("graph", stub.graph.code), ("kernels", stub.plan)):
        print(f"-- {title}\n{text.strip()}")
