"""Writes docs/api.md from the docstrings of the public names. test_documentation.py checks it."""

import ast
import dataclasses
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torchtrace
from torchtrace._report import Report

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
WIDTH = 110

# Each group, the page that explains it, and its names.
GROUPS = [
    ("Capturing", "capture.md", "optimize compile install disable allow_in_graph graph_break mark_dynamic"),
    ("Stubs", "capture.md", "stubs stub on_stub reset Stub"),
    ("Backends", "backends.md", "register_backend lookup_backend list_backends"),
    ("Reports and logs", "reports.md", "report explain Report set_logs"),
    ("Instrumenting", "instrumenting.md", "tap record find_nan passes.tap_all"),
    ("Export", "export.md", "export dispatch_trace export_program joint_graph to_networkx draw"),
    (
        "Passes",
        "passes.md",
        "passes.deduplicate passes.effect_order passes.find_cycle passes.stable_topological_sort",
    ),
    ("Limits and errors", "production.md", "config TorchTraceError GraphBreakError BackendError"),
]


def is_code(paragraph: str) -> bool:
    try:
        ast.parse(textwrap.dedent(paragraph))
    except SyntaxError:
        return False
    return True


def prose(text: str) -> str:
    """Markdown would take a stub's underscores for emphasis."""
    return re.sub(r"(?<![`\w])__(compiled_fn|resume_at)_[\w*<>]*", r"`\g<0>`", text)


def described(subject: object) -> Iterator[str]:
    """Examples use names that they don't define, so they are not marked as Python to run."""
    paragraphs = (inspect.getdoc(subject) or "").split("\n\n")
    for are_code, run in itertools.groupby(paragraphs, is_code):
        text = "\n\n".join(run)
        yield f"```py\n{textwrap.dedent(text)}\n```" if are_code else prose(text)


def signature(name: str, function: Any) -> str:
    """As the source has it, without the annotations."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    parameters = ast.unparse(definition.args).removeprefix("self, ").replace("_NOT_GIVEN", "...")
    text = f"{name}({parameters})".replace("'", '"')
    return textwrap.fill(text, WIDTH, subsequent_indent=" " * (len(name) + 1))


def entry(name: str, subject: Any, level: str = "###") -> Iterator[str]:
    yield f"{level} `{name}`"
    if inspect.isfunction(subject):
        prefix = "" if level != "###" else "torchtrace."
        yield f"```py\n{signature(prefix + name, subject)}\n```"
    yield from described(subject)
    if dataclasses.is_dataclass(subject):
        rows = (f"| `{field.name}` | {field.default} |" for field in dataclasses.fields(subject))
        yield "\n".join(["| Field | Default |", "|---|--:|", *rows])
    elif inspect.isclass(subject):
        members = {key: value for key, value in vars(subject).items() if not key.startswith("_")}
        if rows := [
            f"| `{key}` | {prose(each.__doc__)} |" for key, each in members.items() if not callable(each)
        ]:
            yield "\n".join(["| Attribute | Meaning |", "|---|---|", *rows])
        for key, method in members.items():
            yield from entry(f"{name}.{key}", method, "####") if callable(method) else ()


def look_up(name: str) -> Any:
    owner = torchtrace.passes if name.startswith("passes.") else torchtrace
    return Report if name == "Report" else getattr(owner, name.removeprefix("passes."))


def page() -> str:
    blocks = ["# API reference", "<!-- Made from the docstrings by `make docs`. -->"]
    for title, guide, names in GROUPS:
        blocks += [f"## {title}", f"The manual has [more]({guide})."]
        for name in names.split():
            blocks += entry(name, look_up(name))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
