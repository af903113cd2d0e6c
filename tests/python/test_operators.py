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


NOT_CAPTURED = {"to_sparse"}
# The other variants ask inference alone, which has no data.
NEED_MORE_THAN_METADATA = """
    __getitem__ _segment_reduce.lengths allclose argwhere bincount cholesky combinations corrcoef cov equal
    item linalg.lstsq linalg.lstsq.grad_oriented masked_select nanquantile narrow nn.functional.ctc_loss
    nn.functional.gaussian_nll_loss nn.functional.one_hot nonzero quantile repeat_interleave tensor_split
    unique unique_consecutive
"""


def survey(script, *arguments):
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    reports = json.loads(run.stdout)
    for variant, report in reports.items():
        assert report["wrong"] == {}, variant
    return reports


def check(*arguments):
    for variant, report in survey("operator_samples.py", *arguments).items():
        has_data = variant in ("traced", "inside")
        allowed = NOT_CAPTURED.union(() if has_data else NEED_MORE_THAN_METADATA.split())
        assert {name: why for name, why in report["not_captured"].items() if name not in allowed} == {}, (
            variant
        )


def test_a_few_samples_at_other_sizes():
    assert len(survey("resized_samples.py", "traced", "--samples", "3")["traced"]["general"]) > 400


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", ["traced", "inside", "strided", "gradients", "in_place", "inference", "autocast"]
)
def test_all_samples_at_other_sizes(variant):
    assert survey("resized_samples.py", variant)[variant]["general"]


def test_a_few_samples_of_each_operator():
    check("traced", "inside", "strided", "gradients", "autocast", "--samples", "2")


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


def test_a_few_gradients_of_each_operator():
    assert len(survey("gradient_samples.py", "step", "--samples", "1")["step"]["ours"]) > 300


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["forward", "step", "symbolic", "second"])
def test_all_gradients(variant):
    assert survey("gradient_samples.py", variant)[variant]["ours"]
