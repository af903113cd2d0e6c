"""Runaway input meets a limit, under caps on memory and time, and runs eagerly with one warning."""

import abc
import json
import subprocess
import sys
import warnings

import pytest
import runaway_programs
import torch
from runaway_programs import PROGRAMS

import torchtrace

X = torch.ones(2)
QUICK = [
    "endless_loop",
    "endless_generator",
    "ten_million_iterations",
    "growing_text",
    "huge_list",
    "huge_dict",
    "one_item_of_huge_containers",
    "many_results",
    "containers_that_hold_themselves",
    "deeply_nested_containers",
    "deep_recursion",
]


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
@pytest.mark.parametrize(
    "names",
    [
        pytest.param(QUICK, id="quick"),
        pytest.param([name for name in PROGRAMS if name not in QUICK], id="others", marks=pytest.mark.slow),
    ],
)
def test_programs_meet_their_limits(names):
    done = subprocess.run([sys.executable, runaway_programs.__file__, *names], capture_output=True, text=True)
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert [report["name"] for report in reports] == names, done.stderr
    for report in reports:
        limit = PROGRAMS[report["name"]][1]
        assert report.get("is_right"), report
        assert [limit in warning for warning in report["warnings"]] == ([True] if limit else []), report


def make_class(x, index):
    class Scale(abc.ABC):  # noqa: B024
        factor = index

        def apply(self, x):
            return x * self.factor

    return Scale().apply(x)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, index: x + len(("name",) * index), "L['index']"),
        (lambda x, index: x.reshape([1] * index + [2]).sum(), "L['index']"),
        (make_class, "Scale"),
    ],
)
def test_endless_recompiles_end(function, cause):
    optimized = torchtrace.optimize()(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for index in range(50):
            torch.testing.assert_close(optimized(X, index), function(X, index))
    (warning,) = caught
    assert "recompile_limit (32); last, " in str(warning.message)
    assert cause in str(warning.message)
