"""Every test starts from empty caches and the same seed, and internal faults raise."""

import os
from pathlib import Path

import pytest
import torch

import torchtrace

os.environ["TORCHTRACE_STRICT"] = "1"
os.environ["TORCHTRACE_WAIT_FOR_KERNELS"] = "1"
os.environ["TORCHTRACE_CUDA_PREVIEW"] = "1"
# Scripts that tests start in other folders must import this same torchtrace.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(torchtrace.__file__).parents[1]), os.environ.get("PYTHONPATH")])
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("transformers"):
        pytest.importorskip("transformers")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def fresh_state():
    torchtrace.reset()
    torch.manual_seed(0)
