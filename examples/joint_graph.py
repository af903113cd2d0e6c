"""Ask NetworkX what a small network keeps for its backward pass, and draw it if given a file name."""

import sys

import torch
from torch import nn

import torchtrace


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3)
        self.norm = nn.LayerNorm(6, elementwise_affine=False)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.norm(self.conv(image)).relu().sum()


joint = torchtrace.joint_graph(Net(), (torch.randn(2, 1, 8, 8),))
graph = torchtrace.to_networkx(joint)
phase = graph.nodes(data="phase")
for producer, user, edge in graph.edges(data=True):
    if (phase[producer], phase[user]) == ("forward", "backward"):
        print(f"{graph.nodes[user]['target']} needs {edge['arg']}: {edge['dtype']}{list(edge['shape'])}")

if len(sys.argv) > 1:
    torchtrace.draw(joint, sys.argv[1])
