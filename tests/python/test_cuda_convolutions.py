"""On a GPU, the feature maps between convolutions have their channels last, which the program can't see."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchtrace

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:torchtrace")]


def blocks(count=6):
    layers = [
        layer
        for _ in range(count)
        for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))
    ]
    for convolution in layers[::3]:
        nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(*layers).to("cuda", torch.bfloat16).eval().requires_grad_(False)


def images(batch=2, height=6, width=10):
    return torch.randn(batch, 8, height, width, dtype=torch.bfloat16, device="cuda")


def count_with_channels_last(function, x, folder):
    """Of the convolutions' inputs."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        function(x)
    profile.export_chrome_trace(str(folder / "trace.json"))
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    strides = [
        event["args"]["Input Strides"][0] for event in events if event.get("name") == "aten::convolution"
    ]
    return sum(each[1] == 1 for each in strides)


def check(function, optimized, x):
    results = []
    for run in (optimized, function):
        torch.manual_seed(1)
        results.append(run(x.clone()))
    for actual, expected in zip(*results, strict=True):
        assert (actual.dtype, actual.shape, actual.stride()) == (
            expected.dtype,
            expected.shape,
            expected.stride(),
        )
        assert (actual.float() - expected.float()).norm() <= 0.03 * expected.float().norm()


# Each takes a map and the input, and gives the next map and whatever else is returned.
BETWEEN = {
    "residual": lambda y, x: [y.add_(y.sin())],
    "input added": lambda y, x: [y + x],
    "input written": lambda y, x: [y, x.add_(y)],
    "returned": lambda y, x: [y, y],
    "max pool": lambda y, x: [F.max_pool2d(y, 3, 2, 1)],
    "pooled to a point": lambda y, x: [y, F.avg_pool2d(y, y.shape[2:])],
    "pooled and returned": lambda y, x: [y, F.max_pool2d(y, 2)],
    "cat": lambda y, x: [torch.cat([y, y.cos()], 2)],
    "dropout": lambda y, x: [F.dropout(y)],
    "noise": lambda y, x: [y + torch.rand_like(y)],
    "view": lambda y, x: [y, y.flatten(1) * 2],
    "view written": lambda y, x: [y, y[:, :2].zero_().sum()],
    "no recipe": lambda y, x: [y.erfc() * y],
    "mean": lambda y, x: [y * y.mean((2, 3), True)],
    "float32": lambda y, x: [y.float().tanh().bfloat16()],
    "group norm": lambda y, x: [F.group_norm(y, 2)],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", BETWEEN)
def test_results_and_their_strides_are_eagers(name, dynamic, tmp_path):
    before, after = blocks(16), blocks(2)

    def function(x):
        y, *others = BETWEEN[name](before(x), x)
        return after(y), *others

    optimized = torchtrace.optimize(nopython=True, dynamic=dynamic)(function)
    for x in [images()] * 4 + [images(3, 4, 7)]:
        check(function, optimized, x)
    assert count_with_channels_last(optimized, images(), tmp_path) >= 16


def test_a_lone_convolution_keeps_its_layout(tmp_path):
    assert count_with_channels_last(torchtrace.optimize()(blocks(1)), images(), tmp_path) == 0
