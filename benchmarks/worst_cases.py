#!/usr/bin/env python3
"""What `with optimize(...)` costs Python that has no tensors, and how a very long trace's cost grows.

python worst_cases.py [pure_python] [long_traces]
"""

from __future__ import annotations

import ast
import difflib
import fractions
import functools
import gc
import inspect
import sys
import textwrap
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import networkx
import sympy
import torch
from measure import medians
from scaling import fibonacci
from torch import nn

import torchtrace

SOURCE = inspect.getsource(textwrap)
LINES = SOURCE.splitlines()
SETTINGS = (Path(__file__).parents[1] / "pyproject.toml").read_text()
TEMPLATE = "{% for row in rows if row %}{{ loop.index }}: {{ row | trim | title }}{% endfor %}"


def expand_polynomial() -> Any:
    sympy.core.cache.clear_cache()
    x, y = sympy.symbols("x y")
    return sympy.expand((x + y + 1) ** 6)


# The hook passes over the standard library, and looks for tensors in the arguments of all other functions.
WORKLOADS: dict[str, Callable[[], Any]] = {
    "ast": lambda: ast.unparse(ast.parse(SOURCE)),
    "difflib": lambda: list(difflib.ndiff(LINES[:40], [line.replace("e", "a") for line in LINES[:40]])),
    "fractions": lambda: sum(fractions.Fraction(1, n) for n in range(1, 1000)),
    "tomllib": lambda: tomllib.loads(SETTINGS),
    "jinja2": lambda: jinja2.Template(TEMPLATE).render(rows=LINES),
    "networkx": lambda: networkx.betweenness_centrality(networkx.grid_2d_graph(8, 8)),
    "sympy": expand_polynomial,
    "only calls": lambda: fibonacci(20),
}


def in_block(workload: Callable[[], Any]) -> Any:
    with torchtrace.optimize():
        return workload()


def pure_python() -> None:
    for name, workload in WORKLOADS.items():
        assert in_block(workload) == workload(), name
        plain, hooked = medians(workload, functools.partial(in_block, workload), rounds=9)
        print(f"{name:14}{plain * 1e3:7.2f} ms, in a block {hooked * 1e3:7.2f} ms ({hooked / plain:.2f}x)")
    assert not torchtrace.stubs()


def chain(x: torch.Tensor, count: int) -> torch.Tensor:
    for _ in range(count):
        x = x + 1
    return x


def all_kept(x: torch.Tensor, count: int) -> list[torch.Tensor]:
    return [x + 1 for _ in range(count)]


def all_joined(x: torch.Tensor, count: int) -> torch.Tensor:
    return torch.cat(all_kept(x, count))


def in_place(x: torch.Tensor, count: int) -> torch.Tensor:
    for _ in range(count):
        x.add_(1)
    return x


LAYER = nn.Linear(2, 2)


def modules(x: torch.Tensor, count: int) -> torch.Tensor:
    for _ in range(count):
        x = LAYER(x)
    return x


def first_call_seconds(program: Callable[..., Any], count: int) -> float:
    torchtrace.reset()
    gc.collect()
    start = time.process_time()
    torchtrace.optimize(nopython=True)(program)(torch.ones(2), count)
    return time.process_time() - start


def long_traces() -> None:
    gc.freeze()
    for program in (chain, all_kept, all_joined, in_place, modules):
        short, long = (min(first_call_seconds(program, count) for _ in range(3)) for count in (5_000, 50_000))
        print(
            f"{program.__name__:14}5,000 operations {short * 1e3:4.0f} ms, "
            f"50,000 operations {long * 1e3:5.0f} ms ({long / short:.1f}x)"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (pure_python, long_traces)}
    with torch.no_grad():
        for name in sys.argv[1:] or parts:
            parts[name]()
