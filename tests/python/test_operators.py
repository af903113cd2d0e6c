"""Every operator of PyTorch's own test database: none wrong, and nearly all captured."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("expecttest") is None, reason="PyTorch's operator database needs expecttest"
)


def check(*arguments):
    script = Path(__file__).with_name("operator_samples.py")
    run = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    for variant, report in json.loads(run.stdout).items():
        assert report["wrong"] == {}, variant
        assert len(report["not_captured"]) <= 0.05 * report["operators"], (variant, report["not_captured"])


def test_a_few_samples_of_each_operator():
    check("traced", "inside", "strided", "gradients", "--samples", "2")


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        "traced",
        "inside",
        "plain",
        "strided",
        "gradients",
        "integers",
        "in_place",
        "out",
        "inference",
        "autocast",
    ],
)
def test_all_samples(variant):
    check(variant)
