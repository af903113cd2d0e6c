"""What the page shows of one stub: its graph's code and nodes, and its bytecode."""

import dis
import io
import types
from typing import Any

from torch import fx

from torchtrace import _C
from torchtrace._origins import is_in_torch, module_of, stack_of

_WIDEST_INSTRUCTION = 160  # a constant can be of any size


def of_graph(gm: fx.GraphModule) -> dict[str, Any]:
    """`lines` are those that the graph captured, and a node's `stack` is positions in that list."""
    lines: dict[tuple[str, int, str], int] = {}

    def stack_at(node: fx.Node) -> list[int]:
        stack = stack_of(node)
        shown = [frame for frame in stack if not is_in_torch(frame[0])] or stack
        return [lines.setdefault(frame, len(lines)) for frame in shown]

    positions = {node: position for position, node in enumerate(gm.graph.nodes)}
    nodes = [
        {
            "name": node.name,
            "op": node.op,
            "label": _label_of(node),
            "value": _value_of(node),
            "inputs": [positions[used] for used in node.all_input_nodes],
            "module": module_of(node) or "",
            "stack": stack_at(node),
        }
        for node in positions
    ]
    code = [_code_of(gm)]
    for path, module in gm.named_modules():
        if path and isinstance(module, fx.GraphModule):
            code.append(f"# self.{path}\n{_code_of(module)}")
            for node in module.graph.nodes:
                stack_at(node)
    return {"code": "\n\n".join(code), "nodes": nodes, "lines": list(lines)}


def _code_of(gm: fx.GraphModule) -> str:
    return str(gm.graph.python_code("self").src).strip()  # unlike gm.code, this leaves gm as it is


def _label_of(node: fx.Node) -> str:
    if isinstance(node.target, str):
        return node.target
    return str(getattr(node.target, "__name__", type(node.target).__name__))


def _value_of(node: fx.Node) -> str:
    meta = node.meta.get("tensor_meta")
    if meta is None or not hasattr(meta, "shape"):
        return ""
    return f"{str(meta.dtype).removeprefix('torch.')}{list(meta.shape)}"


def of_bytecode(site: dict[str, Any], traces: list[dict[str, Any]]) -> dict[str, str]:
    """The code in which the site lies, and what these traces of it run instead."""
    title = site["code"].co_qualname + ("" if site["offset"] is None else f", from offset {site['offset']}")
    rewritten = [_disassembly(trace["rewritten"]) for trace in traces if trace["rewritten"]]
    return {"before": f"# {title}\n{_disassembly(site['code'])}", "after": "\n\n".join(rewritten)}


def _disassembly(code: types.CodeType) -> str:
    text = io.StringIO()
    dis.dis(code.replace(co_consts=tuple(map(_harmless, code.co_consts))), file=text, depth=0)
    return "\n".join(line[:_WIDEST_INSTRUCTION] for line in text.getvalue().splitlines())


class _Named:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<{self._name}>"


def _harmless(constant: Any) -> object:
    """Rewritten code holds the program's objects, whose `__repr__` a report must not run."""
    kind = type(constant)
    if kind is tuple:
        return tuple(map(_harmless, constant))
    if kind in (str, bytes, bool, float, complex, types.NoneType, types.CodeType, _C.Stub):
        return constant
    if kind is int and constant.bit_length() < _WIDEST_INSTRUCTION:
        return constant
    has_name = kind in (type, types.FunctionType, types.BuiltinFunctionType)
    return _Named(constant.__qualname__ if has_name else f"{kind.__qualname__} object")
