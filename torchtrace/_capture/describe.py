"""The text of the log topics that show Python objects."""

import dis
import io
import re
import types
from collections.abc import Iterator
from typing import Any

import torch

from torchtrace._capture import source
from torchtrace._fx.origins import printable


def tensor_sizes(gm: torch.fx.GraphModule) -> tuple[str, ...]:
    metas = ((node.name, node.meta.get("tensor_meta")) for node in gm.graph.nodes)
    return tuple(
        f"{name}: {tuple(meta.shape)} {meta.dtype}" for name, meta in metas if hasattr(meta, "shape")
    )


def _with_slots(lines: list[str], slots: dict[str, list[str]]) -> Iterator[str]:
    """The index that follows a load of `.state` or its like gets the name of what is there."""
    for before, line, after in zip(["", *lines], lines, [*lines[1:], ""], strict=False):
        variable, index = re.search(r"\((\.\w+)\)$", before), re.search(r"(\d+)\)?$", line)
        is_indexed = variable and index and ("SUBSCR" in after or "([])" in after)
        names = slots.get(variable[1], [])[int(index[1]) :] if variable and index and is_indexed else []
        yield f"{line}  # {printable(names[0])}" if names else line


def bytecode(original: types.CodeType, rewritten: types.FunctionType, outline: dict[str, Any]) -> str:
    text = io.StringIO()
    for title, code in (("original", original), ("rewritten", rewritten.__code__)):
        print(f"{title}:", file=text)
        dis.dis(code, file=text, depth=0)
    return "\n".join(_with_slots(text.getvalue().rstrip().split("\n"), source.slots_of(outline)))
