"""What C++ and Python must agree on, and what the package takes from PyTorch's private modules."""

import ast
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch

from torchtrace._capture import plans, stances
from torchtrace._tracing import rules

ROOT = Path(__file__).parents[2]


def test_each_name_in_the_table_exists_and_is_used():
    rows = re.findall(
        r'Name (\w+) = \{\s*"([\w.]+)"(?:,\s*"(\w+)")?', (ROOT / "csrc/python/package.h").read_text()
    )
    used = {
        name
        for path in ROOT.glob("csrc/**/*.cpp")
        for name in re.findall(r"package::(\w+)\(", path.read_text())
    }
    assert {name for name, _, _ in rows} == used
    for _, module, attribute in rows:
        assert hasattr(importlib.import_module(f"torchtrace.{module}"), attribute or "__name__")


def enumerators(header, name):
    text = re.sub(r"//.*", "", (ROOT / "csrc" / header).read_text())
    return re.findall(r"\w+", re.search(rf"enum class {name} [^{{]*\{{(.*?)\}}", text, re.DOTALL)[1])


@pytest.mark.parametrize(
    ("header", "name", "in_python"),
    [
        ("trace/rules.h", "Role", [role.name for role in sorted(rules.Role)]),
        ("trace/values/frame.h", "Owner", [owner.name for owner in sorted(rules.Owner)]),
        ("frame/stance.h", "Kind", stances.KINDS),
        ("runtime/launches.h", "Kind", plans.KINDS),
    ],
)
def test_enumerations_have_one_order(header, name, in_python):
    assert [each.lower() for each in enumerators(header, name)] == [
        each.replace("_", "").lower() for each in in_python
    ]


def names_in_python(path):
    """Most are inside functions, where nothing would notice a move until a user came that way."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "torch":
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and re.fullmatch(r"torch[\w.]+", ast.unparse(node)):
            yield ast.unparse(node)


def names_in_cpp(path):
    lookups = re.findall(
        r'(?:global<|global_type<|imported\()"(torch[\w.]*)",\s*"([\w.]+)"', path.read_text()
    )
    return map(".".join, lookups)


def test_pytorch_still_has_the_private_names_that_are_used():
    names = {name for path in ROOT.glob("torchtrace/**/*.py") for name in names_in_python(path)}
    names |= {name for path in ROOT.glob("csrc/**/*.cpp") for name in names_in_cpp(path)}
    assert {"torch._guards.TracingContext", "torch._C._set_conj", "torch._tensor_str.PRINT_OPTS"} <= names
    for name in sorted(names):
        if (
            name.startswith("torch.")
            and "._" in name
            and (torch.cuda.is_available() or "._cuda_" not in name)
        ):
            pkgutil.resolve_name(name)
