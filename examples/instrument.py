"""Watch the values inside a captured model, then find where a NaN comes from."""

import torch
from torch import nn

import torchtrace

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
watched = torchtrace.optimize(passes=[torchtrace.passes.tap_all()])(model)

with torchtrace.record() as log:
    watched(torch.randn(3, 4))
for entry in log:
    print(f"{entry.name} in module {entry.module}: largest magnitude {entry.value.abs().max():.2f}")


def entropy(scores: torch.Tensor) -> torch.Tensor:
    weights = scores.masked_fill(scores < 0, -torch.inf).softmax(0)  # this infinity does no harm
    surprise = -weights.log()  # this one does
    return (weights * surprise).sum()


culprit = torchtrace.find_nan(entropy, torch.tensor([-1.0, 1.0, 2.0]))
assert culprit is not None
print(f"{culprit.name}, line {culprit.lineno}: {culprit.value}")
