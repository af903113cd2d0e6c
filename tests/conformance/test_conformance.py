"""Runs the conformance cases under pytest, each in a forked child, so that a crash fails one test."""

import gc
import importlib.util

import pytest
import torch
from run import fault_in_child, load_cases


@pytest.fixture(scope="module", autouse=True)
def shared_set_up():
    """What each child would otherwise spend a second on."""
    importlib.import_module("torchtrace._fx.sizes")
    torch.testing.assert_close(torch.ones(1), torch.ones(1))
    gc.freeze()
    yield
    gc.unfreeze()


# The children use one thread, so they never wait for a pool that the fork left behind.
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("backend", ["eager", "native"])
@pytest.mark.parametrize("case", load_cases(["*"]), ids=lambda case: case.name)
def test_matches_eager(case, backend):
    if "transformers" in case.body.__code__.co_names and not importlib.util.find_spec("transformers"):
        pytest.skip("needs the transformers package")
    if message := fault_in_child(case, "torchtrace", backend, verbose=True):
        pytest.fail(message, pytrace=False)
