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


# The files that need not run again on another Python, and those that need not with another torch either.
ANY_PYTHON = """aot cached_casts cpu_layers deduplicate distributed export_graphs free_sizes freezing
    fusion fx inference models native networkx operators segments size_rules stores"""
ANY_VERSION = "cuda_sources deduplicate_limits deduplicate_random layers node_order report_page"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        subject = item.path.stem.removeprefix("test_")
        if subject in ANY_PYTHON.split() + ANY_VERSION.split():
            item.add_marker("any_python")
        if subject in ANY_VERSION.split():
            item.add_marker("any_torch")


def pytest_runtest_setup(item):
    if item.get_closest_marker("transformers"):
        pytest.importorskip("transformers")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("real_gpu") and torch.cuda.get_device_name() == "Simulated GPU":
        pytest.skip("needs what the simulated GPU lacks")


@pytest.fixture(autouse=True)
def fresh_state():
    torchtrace.reset()
    torch.manual_seed(0)
