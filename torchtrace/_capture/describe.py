"""The text of the log topics that show Python objects."""

import dis
import io
import types

import torch


def tensor_sizes(gm: torch.fx.GraphModule) -> tuple[str, ...]:
    metas = ((node.name, node.meta.get("tensor_meta")) for node in gm.graph.nodes)
    return tuple(
        f"{name}: {tuple(meta.shape)} {meta.dtype}" for name, meta in metas if hasattr(meta, "shape")
    )


def bytecode(original: types.CodeType, rewritten: types.FunctionType) -> str:
    text = io.StringIO()
    for title, code in (("original", original), ("rewritten", rewritten.__code__)):
        print(f"{title}:", file=text)
        dis.dis(code, file=text, depth=0)
    return text.getvalue().rstrip()
